"""Sorts a checkpoint's tensors into quantized matrices and dense ones, and adds up the memory that they will take."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace

from . import layouts
from .config import Method, Quantization, QuantizationError, unsupported
from .stored import FLOAT8S, FLOATS, Layout, Parts, StoredMatrix, StoredTensor

Describe = Callable[[Parts, Quantization], StoredMatrix]

# How the name of a tensor ends, if its module is quantized. Ignore lists are not needed, and are often wrong.
MARKS: dict[Method, dict[str, Describe]] = {
    Method.AWQ: dict.fromkeys(("qweight", "qzeros"), layouts.awq),
    Method.GPTQ: dict.fromkeys(("qweight", "qzeros"), layouts.gptq),
    Method.COMPRESSED_TENSORS: {"weight_packed": layouts.packed},
    Method.BITSANDBYTES: {"SCB": layouts.bitsandbytes_int8, "weight.absmax": layouts.bitsandbytes_4bit},
    Method.FP8: {},
    Method.MXFP4: {"_blocks": layouts.mxfp4},
}
# Activations and the cache stay in floats, so their scales are not needed.
ACTIVATION_TENSORS = (
    *(f".{of}_{part}" for of in ("input", "output", "q", "k", "v", "kv") for part in ("scale", "zero_point")),
    *(".input_scale_ub", ".input_global_scale", ".activation_scale"),
)
# A dense weight has none of these, unless it was saved after calibration and before compression.
CALIBRATION_TENSORS = ("weight_scale", "weight_zero_point", "weight_g_idx", "weight_global_scale")
CODE_TENSORS = (".qweight", ".weight_packed", ".weight_scale_inv")
TRANSPOSING_METHODS = (Method.AWQ, Method.GPTQ, Method.BITSANDBYTES)  # These store a Conv1D as they would a Linear.


@dataclass(frozen=True)
class Contents:
    matrices: list[StoredMatrix]
    dense: dict[str, StoredTensor]

    @property
    def quantized_weights(self) -> int:
        return sum(math.prod(matrix.shape) for matrix in self.matrices)

    @property
    def quantized_bytes(self) -> int:
        """In memory, with the widened ones."""
        return sum(matrix.bytes for matrix in self.matrices)

    @property
    def dense_weights(self) -> int:
        return sum(tensor.values for tensor in self.dense.values())

    @property
    def packed_bytes(self) -> int:
        """Of all the weights in memory, if the dense ones keep their type."""
        return self.quantized_bytes + sum(tensor.size for tensor in self.dense.values())


def sort_tensors(tensors: Mapping[str, StoredTensor], quantization: Quantization) -> Contents:
    """Raises QuantizationError if a tensor is missing, misshapen or not understood."""
    matrices = []
    for prefix, describe in _quantized_modules(tensors, quantization).items():
        matrix = describe(Parts(tensors, prefix), quantization)
        is_conv1d = quantization.conv1d and quantization.method in TRANSPOSING_METHODS and ".c_" in prefix
        matrices.append(replace(matrix, transposed=True) if is_conv1d else matrix)
    if quantization.method is Method.AWQ:
        matrices = [_with_input_divisors(matrix, tensors) for matrix in matrices]
    taken = {name for matrix in matrices for name in matrix.parts.values()}
    dense = {name: tensor for name, tensor in tensors.items() if name not in taken}
    dense = {name: tensor for name, tensor in dense.items() if not name.endswith(ACTIVATION_TENSORS)}
    _check_rest(dense, matrices, quantization)
    return Contents(matrices, {name: dense[name] for name in dense if not name.endswith(CALIBRATION_TENSORS)})


def _quantized_modules(tensors: Mapping[str, StoredTensor], quantization: Quantization) -> dict[str, Describe]:
    found: dict[str, Describe] = {}
    for name, tensor in tensors.items():
        for suffix, describe in MARKS[quantization.method].items():
            if name.endswith(suffix):
                found[name.removesuffix(suffix)] = describe
        has_bytes = name.endswith(".weight") and tensor.dtype in ("I8", *FLOAT8S)
        if has_bytes and quantization.method in (Method.COMPRESSED_TENSORS, Method.FP8):
            found[name.removesuffix("weight")] = layouts.unpacked
    return found


def _with_input_divisors(matrix: StoredMatrix, tensors: Mapping[str, StoredTensor]) -> StoredMatrix:
    """In an MLP without a gate, AutoAWQ divides the activation's results by scales. The next matrix takes that over."""
    mlp = matrix.name.rsplit(".", 2)[0]
    for name in (f"{mlp}.{activation}.scales" for activation in ("act", "gelu_impl", "activation_fn")):
        divisors = tensors.get(name)
        if divisors and divisors.dtype in FLOATS and divisors.shape == matrix.shape[1:] != matrix.shape[:1]:
            return replace(matrix, parts={**matrix.parts, "input_divisors": name})
    return matrix


def _check_rest(
    dense: Mapping[str, StoredTensor], matrices: Iterable[StoredMatrix], quantization: Quantization
) -> None:
    """To pass over a tensor that bears on a weight would give wrong text."""
    modules = {matrix.name.removesuffix(".weight"): matrix for matrix in matrices}
    for name, tensor in dense.items():
        module, _, part = name.rpartition(".")
        matrix = modules.get(module)
        if part.endswith("bias"):  # Some models save their attention mask under this name, in bytes.
            continue
        if matrix and matrix.layout is Layout.FLOAT8 and part == "weight_zero_point":  # Floats are symmetric.
            continue
        has_codes = (tensor.dtype in ("I8", "U8", *FLOAT8S) and len(tensor.shape) > 1) or name.endswith(CODE_TENSORS)
        if part in CALIBRATION_TENSORS and not matrix:
            if f"{module}.weight" not in dense:
                raise QuantizationError(f"the checkpoint has {name}, but lacks its codes", "copy all of its files")
        elif matrix or has_codes or (part == "scales" and quantization.method in (Method.AWQ, Method.GPTQ)):
            raise unsupported(f"{quantization.method.value}, with the unknown tensor {name}")
