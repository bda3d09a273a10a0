"""Each type of RoPE that the fused runner knows, reduced to a divisor for each frequency and an amplitude."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

Parameters = Mapping[str, Any]
Scaling = tuple[list[float], float]  # the divisors and the amplitude


@dataclass(frozen=True)
class Rope:
    """From one position to the next, pair `i` of a head turns by `base ** (-i / pairs) / divisors[i]`."""

    base: float
    divisors: tuple[float, ...]  # If there are fewer than a head has pairs, the rest of it does not turn.
    amplitude: float = 1.0  # of the cosines and the sines
    # LongRoPE: a sequence of more than `short_length` tokens has other divisors, at all of its positions.
    long_divisors: tuple[float, ...] = ()
    short_length: int | None = None
    axes: tuple[int, ...] = ()  # M-RoPE: whether each pair follows a token's time (0), row (1) or column (2)

    @property
    def when_long(self) -> "Rope":
        return replace(self, divisors=self.long_divisors)


def _blend(factor: float, kept: float) -> float:
    """The divisor of a frequency of which the share `kept` is unscaled, and the rest divided by `factor`."""
    kept = min(max(kept, 0), 1)
    return 1 / (kept + (1 - kept) / factor)


def _unscaled(parameters: Parameters, pairs: int) -> Scaling:
    return [1.0] * pairs, 1.0


def _linear(parameters: Parameters, pairs: int) -> Scaling:
    return [parameters["factor"]] * pairs, 1.0


def _proportional(parameters: Parameters, pairs: int) -> Scaling:
    """The slower pairs do not turn at all."""
    turning = int(parameters.get("partial_rotary_factor", 1.0) * pairs)
    return [parameters["factor"]] * turning + [math.inf] * (pairs - turning), 1.0


def _llama3(parameters: Parameters, pairs: int) -> Scaling:
    """Pairs that turn often within the original context are left alone."""
    few, many = parameters["low_freq_factor"], parameters["high_freq_factor"]
    fastest = parameters["original_max_position_embeddings"] / math.tau
    turns = [fastest * parameters["rope_theta"] ** (-pair / pairs) for pair in range(pairs)]
    kept = [(count - few) / (many - few) if many > few else float(count >= few) for count in turns]
    return [_blend(parameters["factor"], share) for share in kept], 1.0


def _yarn(parameters: Parameters, pairs: int) -> Scaling:
    factor, length = parameters["factor"], parameters["original_max_position_embeddings"]

    def pair_with(turns: float) -> float:
        return pairs * math.log(length / (turns * math.tau), parameters["rope_theta"])

    def amplitude(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    first, last = pair_with(parameters.get("beta_fast") or 32), pair_with(parameters.get("beta_slow") or 1)
    if parameters.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    divisors = [_blend(factor, 1 - (pair - first) / (last - first or 0.001)) for pair in range(pairs)]
    own, shared = parameters.get("mscale"), parameters.get("mscale_all_dim")
    usual = amplitude(own) / amplitude(shared) if own and shared else amplitude(1)
    return divisors, parameters.get("attention_factor", usual)


def _longrope(parameters: Parameters, pairs: int) -> Scaling:
    growth = math.log(max(parameters["factor"], 1), parameters["original_max_position_embeddings"])
    return parameters["short_factor"], parameters.get("attention_factor", math.sqrt(1 + growth))


# `dynamic` changes past the original context, where `rope_length_cap` ends a sequence.
SCALINGS: dict[str, Callable[[Parameters, int], Scaling]] = {
    "default": _unscaled,
    "dynamic": _unscaled,
    "linear": _linear,
    "proportional": _proportional,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
}


# Qwen's vision-language models: their usual `mrope_section`, and whether the three axes take turns.
MROPE = {
    **dict.fromkeys(("qwen2_vl_text", "qwen2_5_vl_text"), ((16, 24, 24), False)),
    "qwen3_vl_text": ((24, 20, 20), True),
    **dict.fromkeys(("qwen3_5_text", "qwen3_5_moe_text"), ((11, 11, 10), True)),
}


def _axes(model_type: str, parameters: Parameters, pairs: int) -> tuple[int, ...]:
    if model_type not in MROPE:
        return ()
    usual, interleaved = MROPE[model_type]
    sections = parameters.get("mrope_section", usual)
    if interleaved:
        return tuple(pair % 3 if pair // 3 < sections[pair % 3] else 0 for pair in range(pairs))
    return tuple(index % 3 for index, size in enumerate(sections) for _ in range(size))


def read_rope(config: Mapping[str, Any], width: int) -> Rope:
    """For the first `width` values of each head."""
    parameters = {name: value for name, value in config["rope_parameters"].items() if value is not None}
    context, original = config["max_position_embeddings"], "original_max_position_embeddings"
    parameters[original] = config.get(original) or parameters.get(original, context)
    parameters.setdefault("factor", context / parameters[original])
    divisors, amplitude = SCALINGS[parameters["rope_type"]](parameters, width // 2)
    axes = _axes(config["model_type"], parameters, len(divisors))
    rope = Rope(parameters["rope_theta"], tuple(divisors), amplitude, axes=axes)
    if parameters["rope_type"] != "longrope":
        return rope
    return replace(rope, long_divisors=tuple(parameters["long_factor"]), short_length=parameters[original])
