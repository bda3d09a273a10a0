"""Unpacks ggml's blocks into codes and scales, without changing a value. All of it is done on whole bytes."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...kernels.quantized import QuantizedRows
from ...metadata.gguf.tensor_types import TensorType

Bytes = NDArray[np.uint8]  # one block to a row
Parts = dict[str, Tensor]  # fields of `QuantizedRows`


def _cut(blocks: Bytes, *lengths: int) -> list[Bytes]:
    """The fields of each block, as copies. The last takes what is left."""
    fields = np.split(blocks, np.cumsum(lengths), axis=1)
    return [field.view(f"V{field.shape[1]}").copy().view(np.uint8) for field in fields]  # quicker than byte by byte


def _bits(packed: Bytes, first: int, count: int) -> Bytes:
    values: Bytes = packed >> np.uint8(first)
    values &= (1 << count) - 1
    return values


def _spread(packed: Bytes, bits: int, run: int) -> Bytes:
    """Each `run` of bytes holds several runs of values: the first in its lowest bits, and so on."""
    out = np.empty((packed.size // run, 8 // bits), f"V{run}")
    for index in range(8 // bits):
        out[:, index] = _bits(packed, bits * index, bits).reshape(-1).view(out.dtype)
    return out.view(np.uint8).reshape(len(packed), -1)


def _join(low: Bytes, high: Bytes, low_bits: int) -> Bytes:
    high *= 1 << low_bits
    low |= high
    return low


def _half(field: Bytes) -> Tensor:
    return torch.from_numpy(field.view(np.float16))


def _signed(field: Bytes, zero: int = 0) -> Tensor:
    return torch.from_numpy(field.view(np.int8) - np.int8(zero))


def _parts(codes: Bytes, scales: Bytes, **others: Tensor) -> Parts:
    return {"codes": torch.from_numpy(codes), "scales": _half(scales), **others}


def _five_bits(low: Bytes, high: Bytes) -> Bytes:
    return _join(_spread(low, 4, 16), np.unpackbits(high, bitorder="little").reshape(len(low), -1), 4)


def _q4_0(blocks: Bytes) -> Parts:
    scales, codes = _cut(blocks, 2)
    return _parts(_spread(codes, 4, 16), scales)


def _q4_1(blocks: Bytes) -> Parts:
    scales, minimums, codes = _cut(blocks, 2, 2)
    return _parts(_spread(codes, 4, 16), scales, minimums=_half(minimums))


def _q5_0(blocks: Bytes) -> Parts:
    scales, high, low = _cut(blocks, 2, 4)
    return _parts(_five_bits(low, high), scales)


def _q5_1(blocks: Bytes) -> Parts:
    scales, minimums, high, low = _cut(blocks, 2, 2, 4)
    return _parts(_five_bits(low, high), scales, minimums=_half(minimums))


def _q8_0(blocks: Bytes) -> Parts:
    scales, codes = _cut(blocks, 2)
    codes ^= 128  # They are signed.
    return _parts(codes, scales)


def _with_minimums(codes: Bytes, scales: Bytes, minimums: Bytes, of_scales: Bytes, of_minimums: Bytes) -> Parts:
    """The K types subtract their minimum, and a `Scheme` adds it."""
    multipliers = {"scale_multipliers": _signed(of_scales), "minimum_multipliers": _signed(of_minimums)}
    return _parts(codes, scales, minimums=-_half(minimums), **multipliers)


def _q2_k(blocks: Bytes) -> Parts:
    multipliers, codes, scales, minimums = _cut(blocks, 16, 64, 2)
    return _with_minimums(_spread(codes, 2, 32), scales, minimums, _bits(multipliers, 0, 4), _bits(multipliers, 4, 4))


def _q3_k(blocks: Bytes) -> Parts:
    high, low, low_multipliers, high_multipliers, scales = _cut(blocks, 32, 64, 8, 4)
    multipliers = _join(_spread(low_multipliers, 4, 8), _spread(high_multipliers, 2, 4), 4)
    codes = _join(_spread(low, 2, 32), _spread(high, 1, 32), 2)
    return _parts(codes, scales, scale_multipliers=_signed(multipliers, 32))


def _six_bit_multipliers(packed: Bytes) -> tuple[Bytes, Bytes]:
    """Eight for the scale and eight for the minimum. The last four of each lend their top bits to the first four."""
    of_scales, of_minimums, rest = _cut(packed, 4, 4)
    return (
        np.hstack([_bits(of_scales, 0, 6), _join(_bits(rest, 0, 4), _bits(of_scales, 6, 2), 4)]),
        np.hstack([_bits(of_minimums, 0, 6), _join(_bits(rest, 4, 4), _bits(of_minimums, 6, 2), 4)]),
    )


def _q4_k(blocks: Bytes) -> Parts:
    scales, minimums, multipliers, codes = _cut(blocks, 2, 2, 12)
    return _with_minimums(_spread(codes, 4, 32), scales, minimums, *_six_bit_multipliers(multipliers))


def _q5_k(blocks: Bytes) -> Parts:
    scales, minimums, multipliers, high, low = _cut(blocks, 2, 2, 12, 32)
    codes = _join(_spread(low, 4, 32), _spread(high, 1, 32), 4)
    return _with_minimums(codes, scales, minimums, *_six_bit_multipliers(multipliers))


def _q6_k(blocks: Bytes) -> Parts:
    low, high, multipliers, scales = _cut(blocks, 128, 64, 16)
    return _parts(_join(_spread(low, 4, 64), _spread(high, 2, 32), 4), scales, scale_multipliers=_signed(multipliers))


def _iq4_xs(blocks: Bytes) -> Parts:
    scales, high, low, codes = _cut(blocks, 2, 2, 4)
    multipliers = _join(_spread(low, 4, 1), _spread(high, 2, 1), 4)
    return _parts(_spread(codes, 4, 16), scales, scale_multipliers=_signed(multipliers, 32))


# MXFP4's scale is a bare exponent, with a bias of 127. It is halved because the table's values are doubled.
_POWERS = torch.tensor([2.0 ** (exponent - 128) for exponent in range(256)]).bfloat16().view(torch.int16).numpy()


def _mxfp4(blocks: Bytes) -> Parts:
    exponents, codes = _cut(blocks, 1)
    scales = torch.from_numpy(_POWERS.take(exponents)).view(torch.bfloat16)
    return {"codes": torch.from_numpy(_spread(codes, 4, 16)), "scales": scales}


_UNPACKERS: dict[str, Callable[[Bytes], Parts]] = {
    "Q4_0": _q4_0, "Q4_1": _q4_1, "Q5_0": _q5_0, "Q5_1": _q5_1, "Q8_0": _q8_0,
    "Q2_K": _q2_k, "Q3_K": _q3_k, "Q4_K": _q4_k, "Q5_K": _q5_k, "Q6_K": _q6_k,
    "IQ4_NL": _q4_0, "IQ4_XS": _iq4_xs, "MXFP4": _mxfp4,
}  # fmt: skip


def unpack(kind: TensorType, rows: Bytes) -> QuantizedRows:
    """`rows` are a matrix's, as they are stored."""
    assert kind.scheme
    parts = _UNPACKERS[kind.name](rows.reshape(-1, kind.block_bytes))
    return QuantizedRows(kind.scheme, **{name: part.view(len(rows), -1) for name, part in parts.items()})
