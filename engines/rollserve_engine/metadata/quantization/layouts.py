"""Each format's tensors for one module, and the shapes that they must have."""

import json
import math
import struct

from .config import Quantization
from .scheme import CODE_BITS, Scheme
from .stored import FLOAT8S, FLOATS, SMALL_BYTES, Layout, Parts, StoredMatrix, StoredTensor

WORD = 32  # bits; so as many values fill a whole number of words, at any width
INTEGERS = {"I32": "i", "I64": "q"}  # as `struct` spells them
LARGEST_BYTE = 127
FLOAT4_DOUBLED = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)  # E2M1's values, times two
MX_GROUP, NVFP4_GROUP = 32, 16


def _words(values: int, bits: int) -> int:
    return -(-values * bits // WORD)


def _scheme(bits: int, group: int, scales: StoredTensor, symmetric: bool | None) -> Scheme:
    held = next(held for held in CODE_BITS if held >= bits)
    return Scheme(held, group, 1 << bits - 1 if symmetric else None, scale_dtype=FLOATS[scales.dtype])


def _matrix(
    parts: Parts, layout: Layout, shape: tuple[int, int], bits: int, scheme: Scheme, rows: int = 1
) -> StoredMatrix:
    return StoredMatrix(f"{parts.prefix}weight", layout, parts.names, shape, bits, scheme, rows)


def _take_group_indices(parts: Parts, suffix: str, inputs: int, group: int, quantization: Quantization) -> None:
    if parts.has(suffix) or (quantization.reordered and group < inputs):
        parts.take("group_indices", suffix, INTEGERS, inputs)


def awq(parts: Parts, quantization: Quantization) -> StoredMatrix:
    groups, outputs = (scales := parts.take("scales", "scales", FLOATS, None, None)).shape
    inputs = parts.take("codes", "qweight", ["I32"], None, _words(outputs, 4)).shape[0]
    parts.take("zero_points", "qzeros", ["I32"], groups, _words(outputs, 4))
    scheme = _scheme(4, parts.span(inputs, groups, quantization.groups), scales, quantization.symmetric)
    return _matrix(parts, Layout.AWQ, (outputs, inputs), 4, scheme)


def gptq(parts: Parts, quantization: Quantization) -> StoredMatrix:
    groups, outputs = (scales := parts.take("scales", "scales", FLOATS, None, None)).shape
    words = parts.take("codes", "qweight", ["I32"], None, outputs).shape[0]
    zero_words = parts.take("zero_points", "qzeros", ["I32"], groups, None).shape[1]
    bits = next((bits for bits in quantization.bits if _words(outputs, bits) == zero_words), None)
    if bits is None:
        raise parts.error("zero_points", f"does not hold {outputs} zero points of {quantization.bits[0]} bits")
    inputs = parts.take("group_indices", "g_idx", INTEGERS, None).values if parts.has("g_idx") else words * WORD // bits
    parts.take("codes", "qweight", ["I32"], _words(inputs, bits), outputs)
    group = parts.span(inputs, groups, quantization.groups)
    _take_group_indices(parts, "g_idx", inputs, group, quantization)
    return _matrix(parts, Layout.GPTQ, (outputs, inputs), bits, _scheme(bits, group, scales, quantization.symmetric))


def _scale_spans(
    parts: Parts, scales: StoredTensor, shape: tuple[int, int], quantization: Quantization
) -> tuple[int, int]:
    """The rows and the inputs under one scale: a tensor, a channel, a group or a block."""
    if len(scales.shape) > 2:
        raise parts.error("scales", f"has the shape {list(scales.shape)}")
    rows, columns = (*scales.shape, 1, 1)[:2]
    return parts.span(shape[0], rows, (1, *quantization.block_rows)), parts.span(shape[1], columns, quantization.groups)


def packed(parts: Parts, quantization: Quantization) -> StoredMatrix:
    codes = parts.take("codes", "weight_packed", ["I32", "U8"], None, None)
    if codes.dtype == "U8":
        return _float4(parts, codes.shape[0], 2 * codes.shape[1])
    stored_shape = parts.take("shape", "weight_shape", INTEGERS, 2)
    outputs, inputs = shape = struct.unpack(f"<2{INTEGERS[stored_shape.dtype]}", stored_shape.read())
    bits = next((bits for bits in quantization.bits if codes.shape == (outputs, _words(inputs, bits))), None)
    if bits is None or bits > 8:
        raise parts.error("codes", f"has the shape {list(codes.shape)}, which does not fit {list(shape)} weights")
    scales = parts.take("scales", "weight_scale", FLOATS)
    rows, group = _scale_spans(parts, scales, shape, quantization)
    if has_zero_points := parts.has("weight_zero_point") or quantization.symmetric is False:
        if parts.take("zero_points", "weight_zero_point", ["I32", "I8"]).dtype == "I8":
            parts.take("zero_points", "weight_zero_point", ["I8"], *scales.shape)
        else:
            parts.take("zero_points", "weight_zero_point", ["I32"], _words(outputs, bits), -(-inputs // group))
    _take_group_indices(parts, "weight_g_idx", inputs, group, quantization)
    return _matrix(parts, Layout.PACKED, shape, bits, _scheme(bits, group, scales, not has_zero_points), rows)


def _float4(parts: Parts, outputs: int, inputs: int) -> StoredMatrix:
    if parts.take("scales", "weight_scale", ["U8", "F8_E4M3"]).dtype == "U8":
        scheme = Scheme(4, MX_GROUP, scale_dtype="bfloat16", table=FLOAT4_DOUBLED)
    else:
        scheme = Scheme(4, NVFP4_GROUP, scale_dtype="float32", table=FLOAT4_DOUBLED)
        if parts.take("scale_divisor", "weight_global_scale", FLOATS).values != 1:
            raise parts.error("scale_divisor", "is not a single number")
    parts.take("scales", "weight_scale", ["U8", "F8_E4M3"], outputs, -(-inputs // scheme.group))
    return _matrix(parts, Layout.FLOAT4, (outputs, inputs), 4, scheme)


def unpacked(parts: Parts, quantization: Quantization) -> StoredMatrix:
    """A byte for each weight, as an integer or as a float."""
    outputs, inputs = (codes := parts.take("codes", "weight", ["I8", *FLOAT8S], None, None)).shape
    is_float = codes.dtype in FLOAT8S
    suffix = "weight_scale_inv" if parts.has("weight_scale_inv") else "weight_scale"  # Both multiply.
    scales = parts.take("scales", suffix, [*FLOATS, "U8", "F8_E8M0"] if is_float else FLOATS)
    rows, group = _scale_spans(parts, scales, (outputs, inputs), quantization)
    _take_group_indices(parts, "weight_g_idx", inputs, group, quantization)
    if is_float:
        return _matrix(parts, Layout.FLOAT8, (outputs, inputs), 8, Scheme(8, group), rows)
    if has_zero_points := parts.has("weight_zero_point") or quantization.symmetric is False:
        parts.take("zero_points", "weight_zero_point", ["I8"], *scales.shape)
    bits = min(max(quantization.bits, default=8), 8)
    return _matrix(parts, Layout.INT8, (outputs, inputs), bits, _scheme(bits, group, scales, not has_zero_points), rows)


def bitsandbytes_int8(parts: Parts, _: Quantization) -> StoredMatrix:
    outputs, inputs = parts.take("codes", "weight", ["I8"], None, None).shape
    parts.take("largest_values", "SCB", FLOATS, outputs)
    if parts.has("weight_format"):
        stored = parts.take("format", "weight_format", ["U8", *INTEGERS])
        if stored.values != 1 or any(stored.read()):
            raise parts.error("format", "says that the weights are tiled for a GPU")
    scheme = Scheme(8, inputs, LARGEST_BYTE + 1, scale_dtype="float32")
    return _matrix(parts, Layout.BITSANDBYTES_INT8, (outputs, inputs), 8, scheme)


def bitsandbytes_4bit(parts: Parts, _: Quantization) -> StoredMatrix:
    """Its blocks run through the flattened matrix, so a group is what divides both a block and a row."""
    kind = "fp4" if parts.has("weight.quant_state.bitsandbytes__fp4") else "nf4"
    stored = parts.take("state", f"weight.quant_state.bitsandbytes__{kind}", ["U8"], None)
    try:
        state = json.loads(stored.read() if stored.size <= SMALL_BYTES else b"")
        (outputs, inputs), block, nested = state["shape"], state["blocksize"], state.get("nested_blocksize")
        if not all(
            type(size) is int and size > 0 for size in (outputs, inputs, block, 1 if nested is None else nested)
        ):
            raise ValueError("a size is not a positive integer")
        if nested:
            float(state["nested_offset"])
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise parts.error("state", f"does not describe a matrix: {error}") from error
    if parts.take("codes", "weight", ["U8", "I8", *FLOATS]).size != -(-outputs * inputs // 2):
        raise parts.error("codes", f"does not hold {outputs} by {inputs} weights")
    blocks = -(-outputs * inputs // block)
    parts.take("largest_values", "weight.absmax", ["U8"] if nested else FLOATS, blocks)
    if nested:
        parts.take("nested_largest_values", "weight.nested_absmax", FLOATS, -(-blocks // nested))
        parts.take("nested_table", "weight.nested_quant_map", FLOATS, 256)
    values = struct.unpack("<16f", parts.take("table", "weight.quant_map", ["F32"], 16).read())
    if not all(abs(value) <= 1 for value in values):
        raise parts.error("table", "has values outside -1 to 1")
    table = tuple(round(value * LARGEST_BYTE) for value in values)
    scheme = Scheme(4, math.gcd(block, inputs), scale_dtype="float32", table=table)
    return _matrix(parts, Layout.BITSANDBYTES_4BIT, (outputs, inputs), 4, scheme)


def mxfp4(parts: Parts, _: Quantization) -> StoredMatrix:
    """gpt-oss keeps all experts of a layer in one tensor."""
    experts, outputs, groups, _size = parts.take("codes", "_blocks", ["U8"], None, None, None, MX_GROUP // 2).shape
    parts.take("scales", "_scales", ["U8"], experts, outputs, groups)
    scheme = Scheme(4, MX_GROUP, scale_dtype="bfloat16", table=FLOAT4_DOUBLED)
    shape = experts * outputs, groups * MX_GROUP
    return StoredMatrix(parts.prefix, Layout.FLOAT4, parts.names, shape, 4, scheme, stack=(experts,), transposed=True)
