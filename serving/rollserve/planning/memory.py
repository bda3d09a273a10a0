"""Estimates a worker's memory from a checkpoint's files, before anything is loaded."""

from dataclasses import dataclass
from typing import Any

from ..config.settings.model import ModelSettings
from ..config.settings.value_types import MB

PROCESS_BYTES = 500 * MB  # Python, torch and transformers
MIN_CACHE_TOKENS = 2048
ASKED_BYTES = {"fp32": 4, "fp16": 2, "bf16": 2}


@dataclass(frozen=True)
class MemoryEstimate:
    file_bytes: int = 0
    bytes_per_weight: int = 4
    cache_values_per_token: int = 0
    draft_bytes: int = 0
    plain: bool = False  # A built-in task quantizes nothing, and on a CPU loads float32 unless told otherwise.

    def needs(self, settings: ModelSettings, ranks: int = 1, on_gpu: bool = False) -> tuple[int, str]:
        """The bytes that one worker needs, and what they are for."""
        if on_gpu and settings.gpu_required_memory_mb:
            return settings.gpu_required_memory_mb * MB, "gpu.required_memory_mb"
        if settings.required_memory_mb:
            return settings.required_memory_mb * MB, "required_memory_mb"
        size = ASKED_BYTES.get(settings.dtype, 4 if self.plain and not on_gpu else self.bytes_per_weight)
        is_int8 = settings.quantize and not (on_gpu or self.plain)
        tokens = settings.kv_cache_tokens or min(MIN_CACHE_TOKENS, settings.max_model_len or MIN_CACHE_TOKENS)
        weights = (self.file_bytes * (1 if is_int8 else size)) // self.bytes_per_weight
        weights, cache = weights + self.draft_bytes, tokens * self.cache_values_per_token * size
        parts = f"{weights // MB} of weights, {cache // MB} of cache for {tokens} tokens"
        return (
            weights + cache + ranks * PROCESS_BYTES,
            f"{parts}, {ranks * PROCESS_BYTES // MB} for {ranks} process(es)",
        )


def estimate_memory(
    weight_bytes: int, config: dict[str, Any], stored_dtype: str | None = None, *, plain: bool = False
) -> MemoryEstimate:
    """`stored_dtype` is what the files hold, if that is known."""
    text = config.get("text_config") or config

    def first(*names: str) -> int:
        return next((text[name] for name in names if isinstance(text.get(name), int)), 0)

    heads = first("num_attention_heads", "n_head") or 1
    width = first("head_dim") or first("hidden_size", "n_embd") // heads
    kv_heads = 1 if text.get("multi_query") else first("num_key_value_heads") or heads
    sixteen_bit = "16" in str(stored_dtype or config.get("dtype") or config.get("torch_dtype"))
    values = 2 * first("num_hidden_layers", "n_layer") * kv_heads * width
    return MemoryEstimate(weight_bytes, 2 if sixteen_bit else 4, values, plain=plain)
