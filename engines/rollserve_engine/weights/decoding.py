"""Turns the tensors of a quantized safetensors checkpoint into those that a dense one would have."""

import logging
import math
from collections.abc import Mapping
from functools import cache, partial

import torch
from torch import Tensor

from ..kernels.lazy_tensor import LazyTensor, Run
from ..kernels.quantized import MatrixSource
from ..metadata.quantization.config import Quantization
from ..metadata.quantization.contents import Contents, sort_tensors
from ..metadata.quantization.stored import Layout, StoredTensor
from .dense import SAFETENSORS_DTYPES
from .formats.awq import Awq
from .formats.bitsandbytes import Bitsandbytes4bit, BitsandbytesInt8
from .formats.compressed_tensors import Int8, Packed
from .formats.floats import Float4, Float8
from .formats.gptq import Gptq
from .formats.source import StoredSource
from .mapping import mapped_addresses
from .widening import WidenedMatrix

log = logging.getLogger(__name__)

MB = 1 << 20
DTYPE_NAMES = {dtype: name for name, dtype in SAFETENSORS_DTYPES.items()}
READERS: dict[Layout, type[StoredSource]] = {
    Layout.AWQ: Awq,
    Layout.GPTQ: Gptq,
    Layout.PACKED: Packed,
    Layout.INT8: Int8,
    Layout.FLOAT8: Float8,
    Layout.FLOAT4: Float4,
    Layout.BITSANDBYTES_INT8: BitsandbytesInt8,
    Layout.BITSANDBYTES_4BIT: Bitsandbytes4bit,
}


def decode(tensors: Mapping[str, Tensor], quantization: Quantization) -> dict[str, Tensor]:
    """Each quantized matrix becomes a `LazyTensor`, and dense tensors pass through. Raises QuantizationError."""
    contents = sort_tensors({name: _describe(tensor) for name, tensor in tensors.items()}, quantization)
    decoded = {name: tensors[name] for name in contents.dense}
    files = mapped_addresses()
    for matrix in contents.matrices:
        mapped = all(any(tensors[name].data_ptr() in file for file in files) for name in matrix.parts.values())
        stored = READERS[matrix.layout](matrix, tensors, quantization, mapped=mapped)
        source = _widened(stored) if matrix.is_widened else stored
        decoded[matrix.name] = LazyTensor(
            [Run(source, 0, matrix.shape[0])], torch.float32, matrix.stack, matrix.transposed
        )
    _log_once(_summary(contents, tensors, quantization))
    return decoded


def _describe(tensor: Tensor) -> StoredTensor:
    dtype = DTYPE_NAMES.get(tensor.dtype, str(tensor.dtype))
    return StoredTensor(dtype, tuple(tensor.shape), tensor.nbytes, partial(_bytes, tensor))


def _bytes(tensor: Tensor) -> bytes:
    return bytes(tensor.flatten().view(torch.uint8).tolist())


def _widened(stored: StoredSource) -> MatrixSource:
    if (divisors := stored.parts.get("input_divisors")) is None:
        return WidenedMatrix(stored.shape, stored.dequantize)
    return WidenedMatrix(stored.shape, lambda start, stop: stored.dequantize(start, stop) / divisors)


def _summary(contents: Contents, tensors: Mapping[str, Tensor], quantization: Quantization) -> str:
    summary = f"{len(contents.matrices)} matrices are stored quantized ({quantization})"
    if widened := [matrix for matrix in contents.matrices if matrix.is_widened]:
        stored = sum(tensors[name].nbytes for matrix in widened for name in matrix.parts.values())
        held = sum(matrix.bytes for matrix in widened)
        summary += f"; {len(widened)} have no kernel, and are widened to 8-bit groups"
        summary += f" ({math.ceil(held / MB)} MB in memory, for {math.ceil(stored / MB)} MB in the files)"
    if quantization.activations:
        summary += "; the scheme's quantization of activations is not applied"
    return summary


@cache
def _log_once(message: str) -> None:
    """A load reads the weights more than once."""
    log.info("%s", message)
