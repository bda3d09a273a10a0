"""Qwen3-Next and Qwen3.5, most of whose layers have a gated delta net in place of attention."""

from ..contents import Contents
from ..header import INTEGERS
from ..shape import Shape
from .fields import RMS_EPSILON, Fields, layer_types, read_experts, rotary

LINEAR = "linear_attention"
LISTED, INTERVAL, SECTIONS = ".attention.recurrent_layers", ".full_attention_interval", ".rope.dimension_sections"


def _hybrid(contents: Contents, shape: Shape) -> Fields:
    """The delta net's sizes are under Mamba's keys."""
    key_heads, value_heads = contents.size(".ssm.group_count"), contents.size(".ssm.time_step_rank")
    width = contents.size(".ssm.state_size")
    if value_heads % key_heads:
        raise contents.damaged(f"it claims {value_heads} value heads over {key_heads} key heads")
    contents.allow(".ssm.inner_size", value_heads * width)
    contents.allow(INTERVAL)
    return rotary(contents, shape, may_be_partial=True) | {
        "head_dim": shape.head_width,
        "rms_norm_eps": contents.number(RMS_EPSILON),
        "layer_types": layer_types(contents, shape, LISTED if contents.is_list(LISTED) else INTERVAL, 4, LINEAR),
        "linear_conv_kernel_dim": contents.size(".ssm.conv_kernel"),
        "linear_key_head_dim": width,
        "linear_value_head_dim": width,
        "linear_num_key_heads": key_heads,
        "linear_num_value_heads": value_heads,
    }


def _mixture(contents: Contents, shape: Shape) -> Fields:
    return {
        "num_experts": shape.experts,
        "num_experts_per_tok": read_experts(contents, shape)["num_experts_per_tok"],
        "moe_intermediate_size": shape.expert_width,
        "shared_expert_intermediate_size": contents.size(".expert_shared_feed_forward_length", shape.mlp_width),
    }


def qwen3_next(contents: Contents, shape: Shape) -> Fields:
    return _hybrid(contents, shape) | _mixture(contents, shape) | {"model_type": "qwen3_next", "norm_topk_prob": True}


def qwen3_5(contents: Contents, shape: Shape) -> Fields:
    fields = _hybrid(contents, shape)
    # The first three sections turn with an image's axes, which for text are all the position. A fourth would not turn.
    sections = contents.array(SECTIONS, INTEGERS)
    if sections.count != 4 or (sizes := sections.read())[3] or min(sizes) < 0:
        raise contents.unsupported("other sections of RoPE than one for each of an image's three axes")
    fields["rope_parameters"] |= {"mrope_section": sizes[:3], "mrope_interleaved": True}
    return fields | {"model_type": "qwen3_5_text"}


def qwen3_5_moe(contents: Contents, shape: Shape) -> Fields:
    fields = qwen3_5(contents, shape) | _mixture(contents, shape)
    del fields["intermediate_size"]
    return fields | {"model_type": "qwen3_5_moe_text"}
