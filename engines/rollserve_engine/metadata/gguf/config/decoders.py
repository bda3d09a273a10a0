"""Llama, its mixtures, and the decoders that came before it."""

from ..contents import Contents
from ..shape import Shape
from .fields import (
    EPSILON,
    RMS_EPSILON,
    WINDOW,
    WINDOW_PATTERN,
    Fields,
    has_bias,
    layer_types,
    like_llama,
    read_experts,
    read_window,
    rotary,
)


def _require_plain_heads(contents: Contents, shape: Shape, kv_heads: int | None = None) -> None:
    """For the architectures that have no field for the width of a head, or for the number of key-value heads."""
    if shape.heads * shape.head_width != shape.width or kv_heads not in (None, shape.kv_heads):
        heads = f"{shape.heads} heads of {shape.head_width} values over {shape.kv_heads} key-value heads"
        raise contents.unsupported(f"a {contents.architecture} model of width {shape.width} with {heads}")


def llama(contents: Contents, shape: Shape) -> Fields:
    fields, window = like_llama(contents, shape), read_window(contents)
    if shape.experts:
        return (
            fields
            | window
            | read_experts(contents, shape)
            | {"model_type": "mixtral", "intermediate_size": shape.expert_width}
        )
    if window["sliding_window"]:
        return fields | window | {"model_type": "mistral"}
    biases = {"attention_bias": has_bias(contents, "attn_output"), "mlp_bias": has_bias(contents, "ffn_down")}
    return fields | biases | {"model_type": "llama"}


def qwen2(contents: Contents, shape: Shape) -> Fields:
    return like_llama(contents, shape) | {"model_type": "qwen2"}


def qwen3(contents: Contents, shape: Shape) -> Fields:
    return like_llama(contents, shape) | {"model_type": "qwen3", "attention_bias": has_bias(contents, "attn_output")}


def qwen3_moe(contents: Contents, shape: Shape) -> Fields:
    experts = read_experts(contents, shape) | {"moe_intermediate_size": shape.expert_width, "norm_topk_prob": True}
    return qwen3(contents, shape) | experts | {"model_type": "qwen3_moe"}


def gpt_oss(contents: Contents, shape: Shape) -> Fields:
    fields = like_llama(contents, shape) | read_experts(contents, shape)
    rope = fields["rope_parameters"]
    contents.allow(".rope.freq_base_swa", rope["rope_theta"])
    if rope["rope_type"] == "yarn":
        rope["truncate"] = False  # No key says so, but it is how these models were trained.
    return fields | {
        "model_type": "gpt_oss",
        "intermediate_size": shape.expert_width,
        "attention_bias": True,
        "sliding_window": contents.size(WINDOW),
        "layer_types": layer_types(contents, shape, WINDOW_PATTERN, 2),
    }


def phi3(contents: Contents, shape: Shape) -> Fields:
    _require_plain_heads(contents, shape)
    fields = rotary(contents, shape, may_be_partial=True) | read_window(contents)
    rope = fields["rope_parameters"]
    if rope["rope_type"] not in ("default", "longrope"):
        raise contents.unsupported(f"a phi3 model with {rope['rope_type']} RoPE scaling")
    fields["original_max_position_embeddings"] = rope.get("original_max_position_embeddings", shape.context)
    return fields | {"model_type": "phi3", "rms_norm_eps": contents.number(RMS_EPSILON)}


def phi2(contents: Contents, shape: Shape) -> Fields:
    _require_plain_heads(contents, shape)
    fields = {"model_type": "phi", "layer_norm_eps": contents.number(EPSILON), "tie_word_embeddings": False}
    return rotary(contents, shape, may_be_partial=True) | fields


def starcoder2(contents: Contents, shape: Shape) -> Fields:
    _require_plain_heads(contents, shape)
    fields = {"norm_epsilon": contents.number(EPSILON), "use_bias": has_bias(contents, "attn_output")}
    return rotary(contents, shape) | read_window(contents) | fields | {"model_type": "starcoder2"}


def gpt_neox(contents: Contents, shape: Shape) -> Fields:
    _require_plain_heads(contents, shape, shape.heads)
    fields = rotary(contents, shape, may_be_partial=True)
    del fields["num_key_value_heads"]
    parallel = contents.flag(".use_parallel_residual", True)
    fields |= {"layer_norm_eps": contents.number(EPSILON), "use_parallel_residual": parallel}
    return fields | {"model_type": "gpt_neox", "attention_bias": has_bias(contents, "attn_output")}


def _like_gpt2(contents: Contents, shape: Shape, kv_heads: int) -> Fields:
    _require_plain_heads(contents, shape, kv_heads)
    sizes = {"n_embd": shape.width, "n_inner": shape.mlp_width, "n_layer": shape.layers, "n_head": shape.heads}
    return sizes | {"n_positions": shape.context, "layer_norm_epsilon": contents.number(EPSILON)}


def gpt2(contents: Contents, shape: Shape) -> Fields:
    return _like_gpt2(contents, shape, shape.heads) | {"model_type": "gpt2"}


def starcoder(contents: Contents, shape: Shape) -> Fields:
    return _like_gpt2(contents, shape, 1) | {"model_type": "gpt_bigcode", "multi_query": True}
