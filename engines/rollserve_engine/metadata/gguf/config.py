"""A file's keys, as the config.json that transformers would have for the model."""

from collections.abc import Callable
from typing import Any

from .contents import Contents
from .header import BOOLEAN, Array
from .rope import DEFAULT_BASE, read_rope
from .shape import Shape

Fields = dict[str, Any]

RMS_EPSILON, EPSILON = ".attention.layer_norm_rms_epsilon", ".attention.layer_norm_epsilon"
WINDOW, WINDOW_PATTERN = ".attention.sliding_window", ".attention.sliding_window_pattern"
OFF_AT_ZERO = (
    *(WINDOW, ".pooling_type", ".nextn_predict_layers", ".expert_used_count", ".expert_group_count"),
    *(".expert_group_used_count", ".expert_shared_count", ".expert_shared_feed_forward_length"),
)
# Gemma's 27B models scale their queries otherwise than the rest. No key says so: llama.cpp too counts the layers.
GEMMA2_27B_LAYERS, GEMMA3_27B_LAYERS = 46, 62


def _require_plain_heads(contents: Contents, shape: Shape, kv_heads: int | None = None) -> None:
    """For the architectures that have no field for the width of a head, or for the number of key-value heads."""
    if shape.heads * shape.head_width != shape.width or kv_heads not in (None, shape.kv_heads):
        heads = f"{shape.heads} heads of {shape.head_width} values over {shape.kv_heads} key-value heads"
        raise contents.unsupported(f"a {contents.architecture} model of width {shape.width} with {heads}")


def _rotary(contents: Contents, shape: Shape, *, may_be_partial: bool = False) -> Fields:
    return {
        "hidden_size": shape.width,
        "intermediate_size": shape.mlp_width,
        "num_hidden_layers": shape.layers,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.kv_heads,
        "max_position_embeddings": shape.context,
        "rope_parameters": read_rope(contents, shape, may_be_partial=may_be_partial),
    }


def _like_llama(contents: Contents, shape: Shape) -> Fields:
    return _rotary(contents, shape) | {"head_dim": shape.head_width, "rms_norm_eps": contents.number(RMS_EPSILON)}


def _window(contents: Contents) -> Fields:
    return {"sliding_window": contents.integer(WINDOW, 0) or None}


def _has_bias(contents: Contents, module: str) -> bool:
    return f"blk.0.{module}.bias" in contents.tensors


def _experts(contents: Contents, shape: Shape) -> Fields:
    used = contents.size(".expert_used_count")
    if used > shape.experts:
        raise contents.damaged(f"each token is to use {used} of its {shape.experts} experts")
    return {"num_local_experts": shape.experts, "num_experts_per_tok": used}


def _llama(contents: Contents, shape: Shape) -> Fields:
    fields, window = _like_llama(contents, shape), _window(contents)
    if shape.experts:
        return fields | window | _experts(contents, shape) | {"model_type": "mixtral"}
    if window["sliding_window"]:
        return fields | window | {"model_type": "mistral"}
    biases = {"attention_bias": _has_bias(contents, "attn_output"), "mlp_bias": _has_bias(contents, "ffn_down")}
    return fields | biases | {"model_type": "llama"}


def _qwen2(contents: Contents, shape: Shape) -> Fields:
    return _like_llama(contents, shape) | {"model_type": "qwen2"}


def _qwen3(contents: Contents, shape: Shape) -> Fields:
    return _like_llama(contents, shape) | {"model_type": "qwen3", "attention_bias": _has_bias(contents, "attn_output")}


def _qwen3_moe(contents: Contents, shape: Shape) -> Fields:
    experts = _experts(contents, shape) | {"moe_intermediate_size": shape.mlp_width, "norm_topk_prob": True}
    return _qwen3(contents, shape) | experts | {"model_type": "qwen3_moe"}


def _phi3(contents: Contents, shape: Shape) -> Fields:
    _require_plain_heads(contents, shape)
    fields = _rotary(contents, shape, may_be_partial=True) | _window(contents)
    rope = fields["rope_parameters"]
    if rope["rope_type"] not in ("default", "longrope"):
        raise contents.unsupported(f"a phi3 model with {rope['rope_type']} RoPE scaling")
    fields["original_max_position_embeddings"] = rope.get("original_max_position_embeddings", shape.context)
    return fields | {"model_type": "phi3", "rms_norm_eps": contents.number(RMS_EPSILON)}


def _phi2(contents: Contents, shape: Shape) -> Fields:
    _require_plain_heads(contents, shape)
    fields = {"model_type": "phi", "layer_norm_eps": contents.number(EPSILON), "tie_word_embeddings": False}
    return _rotary(contents, shape, may_be_partial=True) | fields


def _starcoder2(contents: Contents, shape: Shape) -> Fields:
    _require_plain_heads(contents, shape)
    fields = {"norm_epsilon": contents.number(EPSILON), "use_bias": _has_bias(contents, "attn_output")}
    return _rotary(contents, shape) | _window(contents) | fields | {"model_type": "starcoder2"}


def _gpt_neox(contents: Contents, shape: Shape) -> Fields:
    _require_plain_heads(contents, shape, shape.heads)
    fields = _rotary(contents, shape, may_be_partial=True)
    del fields["num_key_value_heads"]
    parallel = contents.flag(".use_parallel_residual", True)
    fields |= {"layer_norm_eps": contents.number(EPSILON), "use_parallel_residual": parallel}
    return fields | {"model_type": "gpt_neox", "attention_bias": _has_bias(contents, "attn_output")}


def _like_gpt2(contents: Contents, shape: Shape, kv_heads: int) -> Fields:
    _require_plain_heads(contents, shape, kv_heads)
    sizes = {"n_embd": shape.width, "n_inner": shape.mlp_width, "n_layer": shape.layers, "n_head": shape.heads}
    return sizes | {"n_positions": shape.context, "layer_norm_epsilon": contents.number(EPSILON)}


def _gpt2(contents: Contents, shape: Shape) -> Fields:
    return _like_gpt2(contents, shape, shape.heads) | {"model_type": "gpt2"}


def _starcoder(contents: Contents, shape: Shape) -> Fields:
    return _like_gpt2(contents, shape, 1) | {"model_type": "gpt_bigcode", "multi_query": True}


def _sliding_layers(contents: Contents, layers: int, period: int) -> list[bool]:
    """A file lists them, or gives a period whose last layer attends to everything."""
    if not isinstance(contents.keys.get(contents.architecture + WINDOW_PATTERN), Array):
        period = contents.size(WINDOW_PATTERN, period)
        return [(index + 1) % period > 0 for index in range(layers)]
    if (listed := contents.array(WINDOW_PATTERN, (BOOLEAN,))).count != layers:
        raise contents.damaged(f"it has {layers} layers, and a sliding window pattern for {listed.count:,}")
    return listed.read()


def _like_gemma(contents: Contents, shape: Shape, window: int, period: int, is_27b: bool) -> Fields:
    window, sliding = contents.integer(WINDOW, window), _sliding_layers(contents, shape.layers, period)
    return _like_llama(contents, shape) | {
        "sliding_window": window or shape.context,
        "layer_types": ["sliding_attention" if slides and window else "full_attention" for slides in sliding],
        "query_pre_attn_scalar": shape.width // shape.heads if is_27b else shape.head_width,
    }


def _gemma2(contents: Contents, shape: Shape) -> Fields:
    fields = _like_gemma(contents, shape, 4096, 2, shape.layers == GEMMA2_27B_LAYERS)
    contents.allow(".rope.freq_base_swa", fields["rope_parameters"]["rope_theta"])
    fields["attn_logit_softcapping"] = contents.number(".attn_logit_softcapping", 50) or None
    fields["final_logit_softcapping"] = contents.number(".final_logit_softcapping", 30) or None
    return fields | {"model_type": "gemma2"}


def _gemma3(contents: Contents, shape: Shape) -> Fields:
    fields = _like_gemma(contents, shape, 0, 6, shape.layers == GEMMA3_27B_LAYERS)
    local = {"rope_type": "default", "rope_theta": contents.number(".rope.freq_base_swa", 0) or DEFAULT_BASE}
    fields["rope_parameters"] = {"full_attention": fields["rope_parameters"], "sliding_attention": local}
    fields["final_logit_softcapping"] = contents.number(".final_logit_softcapping", 0) or None
    return fields | {"model_type": "gemma3_text"}


# By `general.architecture`. Mistral and Mixtral are `llama` there.
ARCHITECTURES: dict[str, Callable[[Contents, Shape], Fields]] = {
    "llama": _llama,
    "qwen2": _qwen2,
    "qwen3": _qwen3,
    "qwen3moe": _qwen3_moe,
    "phi2": _phi2,
    "phi3": _phi3,
    "gemma2": _gemma2,
    "gemma3": _gemma3,
    "starcoder": _starcoder,
    "starcoder2": _starcoder2,
    "gptneox": _gpt_neox,
    "gpt2": _gpt2,
}


def read_config(contents: Contents, shape: Shape) -> Fields:
    for key in (RMS_EPSILON, EPSILON, ".tensor_data_layout"):  # A file may have the other kind of norm's epsilon too.
        contents.allow(key)
    for key in OFF_AT_ZERO:
        contents.allow(key, 0)
    contents.allow(".attention.causal", True)
    common = {"vocab_size": shape.vocabulary, "tie_word_embeddings": "output.weight" not in contents.tensors}
    fields = common | ARCHITECTURES[contents.architecture](contents, shape)
    if shape.experts and "num_local_experts" not in fields:
        raise contents.unsupported(f"a {contents.architecture} model with experts")
    return fields
