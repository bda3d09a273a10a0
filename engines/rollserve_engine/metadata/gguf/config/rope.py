"""A file's RoPE, as transformers' `rope_parameters`."""

import math
from typing import Any

from ..contents import Contents
from ..header import quoted
from ..shape import Shape

DEFAULT_BASE = 10000.0
FACTORS, SHORT_FACTORS, LONG_FACTORS = "rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight"
STILL = 1e20  # A divisor above this stands for a pair that does not turn.
YARN_KEYS = {"attention_factor": "yarn_attn_factor", "beta_fast": "yarn_beta_fast", "beta_slow": "yarn_beta_slow"}


def _longrope(short: list[float], long: list[float], length: int, context: int, attention: float) -> dict[str, Any]:
    factors = {"short_factor": short, "long_factor": long, "factor": max(context / length, 1.0)}
    return {
        "rope_type": "longrope",
        "original_max_position_embeddings": length,
        "attention_factor": attention,
    } | factors


def _scaling(contents: Contents, context: int, pairs: int) -> dict[str, Any]:
    kind = contents.text(".rope.scaling.type", "linear")
    factor = contents.number(".rope.scaling.factor", contents.number(".rope.scale_linear", 0)) or 1.0
    length = contents.integer(".rope.scaling.original_context_length", 0) or context
    contents.allow(".rope.scaling.finetuned")
    contents.allow(".rope.scaling.attn_factor", 1)
    if kind == "yarn":
        contents.allow(".rope.scaling.yarn_ext_factor", 1, -1)
        given = {field: contents.number(f".rope.scaling.{key}", 0) for field, key in YARN_KEYS.items()}
        yarn = {"rope_type": "yarn", "factor": factor, "original_max_position_embeddings": length}
        return yarn | {field: value for field, value in given.items() if value}
    if kind not in ("none", "linear", "longrope"):
        raise contents.unsupported(f"the RoPE scaling {quoted(kind)}")
    factor = factor if kind == "linear" else 1.0

    def divisors(name: str) -> list[float]:
        return [factor * value for value in contents.factors(name, pairs)]

    if kind == "longrope" or LONG_FACTORS in contents.tensors:
        attention = contents.number(".rope.scaling.attn_factor", 1)
        return _longrope(divisors(SHORT_FACTORS), divisors(LONG_FACTORS), length, context, attention)
    if FACTORS in contents.tensors:
        # Llama 3.1's scaling arrives as a divisor for each frequency, and only LongRoPE takes such a list.
        return _longrope(divisors(FACTORS), divisors(FACTORS), context, context, 1.0)
    return {"rope_type": "default"} if factor == 1 else {"rope_type": "linear", "factor": factor}


def _share(part: int, whole: int) -> float:
    share = part / whole  # transformers multiplies it back, and rounds down.
    return share if int(whole * share) == part else math.nextafter(share, 1)


def read_rope(contents: Contents, shape: Shape, *, may_be_partial: bool = False) -> dict[str, Any]:
    width = contents.size(".rope.dimension_count", shape.head_width)
    if width % 2 or width > shape.head_width or (width < shape.head_width and not may_be_partial):
        raise contents.unsupported(f"RoPE over {width} of a head's {shape.head_width} values")
    rope = _scaling(contents, shape.context, width // 2)
    rope["rope_theta"] = contents.number(".rope.freq_base", 0) or DEFAULT_BASE
    if may_be_partial:
        rope["partial_rotary_factor"] = _share(width, shape.head_width)
    return rope


def read_proportional_rope(contents: Contents, shape: Shape) -> dict[str, Any]:
    """Gemma 4's arrives as a divisor for each frequency: 1 for the fastest, and a huge one for the rest."""
    contents.allow(".rope.dimension_count", shape.head_width)
    divisors = contents.factors(FACTORS, shape.head_width // 2)
    turning = divisors.count(1)
    if not turning or min(divisors[turning:], default=math.inf) < STILL:
        raise contents.unsupported(f"other {FACTORS} than those of proportional RoPE")
    base = contents.number(".rope.freq_base", 0) or DEFAULT_BASE
    return {"rope_type": "proportional", "rope_theta": base, "partial_rotary_factor": _share(turning, len(divisors))}
