"""The fields of a config that several architectures read alike."""

from typing import Any

from ..contents import Contents
from ..header import BOOLEAN
from ..shape import Shape
from .rope import read_rope

Fields = dict[str, Any]

RMS_EPSILON, EPSILON = ".attention.layer_norm_rms_epsilon", ".attention.layer_norm_epsilon"
WINDOW, WINDOW_PATTERN = ".attention.sliding_window", ".attention.sliding_window_pattern"
FULL, SLIDING = "full_attention", "sliding_attention"


def rotary(contents: Contents, shape: Shape, *, may_be_partial: bool = False) -> Fields:
    return {
        "hidden_size": shape.width,
        "intermediate_size": shape.mlp_width or shape.expert_width,
        "num_hidden_layers": shape.layers,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.kv_heads,
        "max_position_embeddings": shape.context,
        "rope_parameters": read_rope(contents, shape, may_be_partial=may_be_partial),
    }


def like_llama(contents: Contents, shape: Shape) -> Fields:
    return rotary(contents, shape) | {"head_dim": shape.head_width, "rms_norm_eps": contents.number(RMS_EPSILON)}


def read_window(contents: Contents) -> Fields:
    return {"sliding_window": contents.integer(WINDOW, 0) or None}


def has_bias(contents: Contents, module: str) -> bool:
    return f"blk.0.{module}.bias" in contents.tensors


def read_experts(contents: Contents, shape: Shape) -> Fields:
    used = contents.size(".expert_used_count")
    if used > shape.experts:
        raise contents.damaged(f"each token is to use {used} of its {shape.experts} experts")
    return {"num_local_experts": shape.experts, "num_experts_per_tok": used}


def layer_types(contents: Contents, shape: Shape, pattern_key: str, period: int, other: str = SLIDING) -> list[str]:
    """A file lists which layers are of the `other` type, or gives a period whose last layer attends to everything."""
    if contents.is_list(pattern_key):
        listed = contents.for_each_layer(pattern_key, (BOOLEAN,), shape.layers + shape.draft_layers)
        return [other if is_other else FULL for is_other in listed[: shape.layers]]
    period = contents.size(pattern_key, period)
    return [other if (index + 1) % period else FULL for index in range(shape.layers)]
