"""Estimates a worker's memory before anything is loaded, and finds the settings under which it would fit."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any, NamedTuple

from rollserve_engine.metadata.architectures import Config, flat_unsupported_reason, read_size
from rollserve_engine.metadata.families import READERS
from rollserve_engine.metadata.quantization import int4
from rollserve_engine.metadata.quantization.scheme import WIDENED

from ..config.settings.model import ModelSettings
from ..config.settings.value_types import MB
from ..errors import OutOfMemory
from .placement import Device, ParallelConfig
from .weights import StoredWeights

PROCESS_BYTES = 500 * MB  # Python, torch and transformers
MIN_CACHE_TOKENS = 2048
MIN_STATES = 3  # one sequence's, and its checkpoints
WINDOW_SLACK = 256  # tokens that a sequence holds beyond its sliding window
CACHE_STEP = 256  # tokens; no smaller cache is advised
SCALE_BYTES = 4  # in an 8-bit cache, for each key and each value of a head
ASKED_BYTES = {"fp32": 4, "fp16": 2, "bf16": 2}
ROUNDED_BYTES = {
    "cpu": {"int8": 1, "int4": int4.BITS_PER_WEIGHT / 8},
    "gpu": {"int8": WIDENED.bits_per_weight / 8, "int4": int4.BITS_PER_WEIGHT / 8},
}


class Footprint(NamedTuple):
    """Of one worker, in bytes."""

    weights: int
    cache: int
    cache_tokens: int
    ranks: int
    stated: tuple[str, int] | None = None  # a key, and the bytes that it puts in place of the sum

    @property
    def process(self) -> int:
        return self.ranks * PROCESS_BYTES

    @property
    def total(self) -> int:
        return self.stated[1] if self.stated else self.weights + self.cache + self.process

    @property
    def parts(self) -> str:
        if self.stated:
            return self.stated[0]
        cache = f"{self.cache // MB} of cache for {self.cache_tokens} tokens"
        return f"{self.weights // MB} of weights, {cache}, {self.process // MB} for {self.ranks} process(es)"


@dataclass(frozen=True)
class MemoryEstimate:
    weights: StoredWeights = field(default_factory=StoredWeights)
    cache_vectors: int = 0  # for each token: a key and a value, in each head of each layer
    head_width: int = 0
    paged: bool = False  # whether the fused or the flat runner can take it
    plain: bool = False  # A built-in task quantizes nothing, and on a CPU loads float32 unless told otherwise.
    draft: StoredWeights = field(default_factory=StoredWeights)
    window: int = 0  # in tokens, of the layers that have a sliding window
    window_vectors: int = 0  # their part of `cache_vectors`
    state_bytes: int = 0  # of one sequence's recurrent state

    def why_dequantized(self, settings: ModelSettings, device: Device, parallel: ParallelConfig) -> str | None:
        """Where quantized weights become floats again, if they do."""
        if self.plain:
            return "in plain mode"
        if device.gpus and (not self.paged or settings.runner == "fallback"):
            return "on a GPU's fallback runner"
        return "in a split by layers" if len(device.gpus) > parallel.ranks else None

    def rounds_to(self, settings: ModelSettings, device: Device, parallel: ParallelConfig) -> str | None:
        """`option.quantize`, where it applies."""
        return (
            None if self.weights.quantized or self.why_dequantized(settings, device, parallel) else settings.rounds_to
        )

    def has_int8_cache(self, settings: ModelSettings, device: Device) -> bool:
        is_paged = self.paged and not self.plain and settings.runner != "fallback"
        return settings.kv_cache_dtype == "int8" and is_paged and not device.gpus

    def quantizes_draft(self, settings: ModelSettings) -> bool:
        speculates = self.paged and not (self.plain or self.state_bytes) and settings.speculative_length != 0
        return bool(settings.speculative_model_quantization) and speculates

    def can_draft_for_itself(self, settings: ModelSettings, device: Device, parallel: ParallelConfig) -> bool:
        """Whether a 4-bit copy would be any smaller."""
        return not self.weights.quantized and self.rounds_to(settings, device, parallel) != "int4"

    def footprint(self, settings: ModelSettings, device: Device, parallel: ParallelConfig) -> Footprint:
        rounds_to = self.rounds_to(settings, device, parallel)

        def float_size(stored: StoredWeights) -> int:
            return ASKED_BYTES.get(settings.dtype, 4 if self.plain and not device.gpus else stored.dense_size)

        def held(stored: StoredWeights, rounds_to: str | None) -> int:
            size = float_size(stored)
            is_widened = self.why_dequantized(settings, device, parallel)
            codes = stored.quantized * size if is_widened else stored.quantized_bytes
            return codes + int(stored.dense * ROUNDED_BYTES[device.kind].get(rounds_to or "", size))

        vector = self.head_width * (2 if rounds_to == "int8" and not device.gpus else float_size(self.weights))
        if self.has_int8_cache(settings, device):
            vector = self.head_width + SCALE_BYTES
        tokens = settings.kv_cache_tokens or min(MIN_CACHE_TOKENS, settings.max_model_len or MIN_CACHE_TOKENS)
        stated = None
        if device.gpus and settings.gpu_required_memory_mb:
            stated = "gpu.required_memory_mb", settings.gpu_required_memory_mb * MB
        elif settings.required_memory_mb:
            stated = "required_memory_mb", settings.required_memory_mb * MB
        weights = held(self.weights, rounds_to)
        if not self.quantizes_draft(settings):
            weights += held(self.draft, rounds_to)
        elif settings.speculative_draft_model or self.can_draft_for_itself(settings, device, parallel):
            weights += held(self.draft if settings.speculative_draft_model else self.weights, "int4")
        in_windows = (settings.max_rolling_batch_size + 1) * (self.window + (settings.prefill_tokens or WINDOW_SLACK))
        dropped = max(0, tokens - in_windows) * self.window_vectors if self.paged and not self.plain else 0
        cache = (tokens * self.cache_vectors - dropped) * vector + MIN_STATES * self.state_bytes
        return Footprint(weights, cache, tokens, parallel.ranks, stated)


def estimate_memory(weights: StoredWeights, config: Config, *, plain: bool = False) -> MemoryEstimate:
    text = config.get("text_config") or config
    heads = read_size(text, "num_attention_heads", "n_head") or 1
    width = read_size(text, "head_dim") or read_size(text, "hidden_size", "n_embd") // heads
    kv_heads = 1 if text.get("multi_query") else read_size(text, "num_key_value_heads") or heads
    types = listed if isinstance(listed := text.get("layer_types"), list) else []
    recurrent, sliding = types.count("linear_attention"), types.count("sliding_attention")
    layers = read_size(text, "num_hidden_layers", "n_layer") - recurrent
    state = math.prod(
        read_size(text, f"linear_{size}") for size in ("num_value_heads", "key_head_dim", "value_head_dim")
    )
    paged = not flat_unsupported_reason(config) or text.get("model_type") in READERS
    estimate = MemoryEstimate(weights, 2 * layers * kv_heads, width, paged, plain, state_bytes=recurrent * state * 4)
    return replace(estimate, window=read_size(text, "sliding_window"), window_vectors=2 * sliding * kv_heads)


def unknown_weights(size: int) -> MemoryEstimate:
    """Of which only the bytes are known. They count as float32."""
    return MemoryEstimate(StoredWeights(dense=size // 4))


Change = dict[str, Any]  # of settings, by attribute


def _smaller_settings(
    estimate: MemoryEstimate, now: Footprint, need: Callable[[Change], int], room: int
) -> tuple[list[Change], Change]:
    """The changes that would each make it fit, with the mildest first; and the one that needs least."""
    if not estimate.weights.format:  # Other code than ours holds them.
        return [], {}

    def with_shorter_cache(change: Change) -> Change:
        least = need(change | {"kv_cache_tokens": CACHE_STEP})
        step = need(change | {"kv_cache_tokens": 2 * CACHE_STEP}) - least
        if estimate.plain or not step or now.cache_tokens <= CACHE_STEP:
            return change
        return change | {"kv_cache_tokens": CACHE_STEP * (1 + max(0, room - least) // step)}

    dtype, cache = {"dtype": "bf16"}, {"kv_cache_dtype": "int8"}
    roundings = [{"quantize": "int8"}, {"quantize": "int4"}]
    if fitting := [one for one in (dtype, cache, with_shorter_cache({}), *roundings) if need(one) <= room]:
        return fitting, {}
    mixes = sorted((a | b | c for a, b, c in product([{}, *roundings], [{}, dtype], [{}, cache])), key=len)
    least = with_shorter_cache(min(mixes, key=lambda mix: need(mix | {"kv_cache_tokens": CACHE_STEP})))
    return [mix for mix in (*mixes, least) if need(mix) <= room][:1], least


def require_memory(
    estimate: MemoryEstimate,
    settings: ModelSettings,
    device: Device,
    parallel: ParallelConfig,
    free: int,
    workers: int = 1,
    *,
    one_rank: bool = False,
) -> None:
    """Raises OutOfMemory, with the settings that would make it fit. With `one_rank`, the others run elsewhere."""
    shares = parallel.ranks if one_rank else 1

    def need(change: Change) -> int:
        return estimate.footprint(replace(settings, **change), device, parallel).total // shares

    def shown(change: Change) -> str:
        keys = " and ".join(f"option.{name}={value}" for name, value in change.items())
        return f"{keys} ({need(change) // MB} MB)"

    key = "gpu.reserved_memory_mb" if device.gpus else "reserved_memory_mb"
    reserved = (settings.gpu_reserved_memory_mb if device.gpus else settings.reserved_memory_mb) * MB
    room, now = (free - reserved) // workers, estimate.footprint(settings, device, parallel)
    if need({}) <= room:
        return
    fitting, least = _smaller_settings(estimate, now, need, room)
    ways = [shown(change) for change in fitting]
    if (fewer := (free - reserved) // need({})) > 0:
        ways.insert(0, f"{fewer} worker{'s' * (fewer > 1)}")
    if ways:
        fix = f"it would fit with {', or with '.join(ways)}"
    elif now.stated:
        fix = f"lower {now.stated[0]}, or remove it to have the need estimated"
    else:
        fix = "no setting would make it fit" + (f", not even {shown(least)}" if least else "")
        fix += ": use a smaller model, or correct the estimate with required_memory_mb"
    each = f"each of {workers} workers needs" if workers > 1 else "a worker needs"
    parts = f"one rank's share of {now.parts}" if shares > 1 else now.parts
    kept = f", of which {key} keeps {reserved // MB}" if reserved else ""
    numbers = f"{each} about {need({}) // MB} MB ({parts}), but {free // MB} MB are free{kept}"
    raise OutOfMemory(f"not enough memory on {device}: {numbers}", fix)
