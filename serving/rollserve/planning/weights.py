"""How a checkpoint's weights are stored, in the same terms for every format. Only headers are read."""

import re
from dataclasses import dataclass

from rollserve_engine.metadata.files import read_contents, stored_dtype
from rollserve_engine.metadata.gguf.model import GgufModel
from rollserve_engine.metadata.quantization.config import (
    Method,
    Quantization,
    QuantizationError,
    find_quantization,
    stored_quantization,
)
from rollserve_engine.metadata.quantization.stored import FLOATS

from ..artifacts.fetch import Files
from ..config.settings.value_types import MB


@dataclass(frozen=True)
class StoredWeights:
    format: str = ""  # such as "bfloat16", "AWQ, 4 bits" or "GGUF, Q4_K_M"
    dense: int = 0  # a count of weights
    dense_size: int = 4  # the bytes of each
    quantized: int = 0  # a count of weights
    quantized_bytes: int = 0  # in a worker's memory
    method: Method | None = None
    bits: tuple[int, ...] = ()  # those that the format is known by
    widened: str | None = None  # says what has no kernel, and what that costs


def _of_gguf(model: GgufModel) -> StoredWeights:
    quantized = [tensor for tensor in model.tensors if tensor.type.scheme]
    count = sum(tensor.weights for tensor in quantized)
    return StoredWeights(
        f"GGUF, {model.file_type}",
        model.parameters - count,
        4 if model.config["dtype"] == "float32" else 2,
        count,
        sum(tensor.type.memory_bytes(tensor.weights) for tensor in quantized),
        bits=tuple(map(int, re.findall(r"\d+", model.file_type)[:1])),
        widened=model.widening_cost,
    )


def _of_quantized(files: Files, quantization: Quantization, dense_size: int) -> StoredWeights | None:
    if any(file.suffix != ".safetensors" for file in files.weights):  # A pickle tells only its size.
        count, method = files.weight_bytes * 8 // min(quantization.bits, default=8), quantization.method
        return StoredWeights(str(quantization), 0, dense_size, count, files.weight_bytes, method, quantization.bits)
    contents = read_contents(files.weights, quantization)
    if not contents.matrices:  # Its config is a leftover.
        return None
    widened = [matrix for matrix in contents.matrices if matrix.is_widened]
    held = sum(matrix.bytes for matrix in widened) // MB
    cost = f"have no kernel and are widened to 8-bit integers: they take {held} MB in memory"
    return StoredWeights(
        str(quantization),
        contents.dense_weights,
        dense_size,
        contents.quantized_weights,
        contents.quantized_bytes,
        quantization.method,
        quantization.bits,
        f"{len(widened)} of its {len(contents.matrices)} quantized matrices {cost}" if widened else None,
    )


def describe_weights(files: Files) -> StoredWeights:
    """Raises QuantizationError or DamagedFile for what would fail at load."""
    if files.gguf:
        return _of_gguf(files.gguf)
    config = files.config
    dtype = FLOATS.get(stored_dtype(files.weights) or "") or str(config.get("dtype") or config.get("torch_dtype"))
    size = 2 if "16" in dtype else 4
    try:
        quantization = find_quantization(config, files.path)
    except QuantizationError:
        if not (method := stored_quantization(config)):
            raise
        return StoredWeights(method, files.weight_bytes // size, size)  # In plain mode transformers may read it.
    found = _of_quantized(files, quantization, size) if quantization else None
    return found or StoredWeights(dtype if size == 2 else "float32", files.weight_bytes // size, size)
