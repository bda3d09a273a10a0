"""The families of the fused runner: it reads a config into a `Description`, or says what in it none can hold."""

from collections.abc import Callable, Set
from typing import Any, NamedTuple

from . import layers
from .architectures import Config, all_rope_parameters
from .description import Description, Layer
from .rope import SCALINGS


class Reader(NamedTuple):
    layer: Callable[[Config, int], Layer]
    fields: Set[str]  # those of the config that it honours
    activations: Set[str] = layers.GELUS.keys()
    scales_embedding: bool = False


# The fields of a config that do not bear on a forward at all.
_IRRELEVANT_FIELDS = {
    *("bos_token_id", "eos_token_id", "initializer_range", "model_type", "pad_token_id", "pretraining_tp"),
    *("attention_dropout", "classifier_dropout", "embedding_dropout", "hidden_dropout", "residual_dropout"),
    *("attn_pdrop", "embd_pdrop", "resid_pdrop", "is_decoder", "use_cache"),
    *("summary_activation", "summary_first_dropout", "summary_proj_to_labels", "summary_type", "summary_use_proj"),
    *("attention_softmax_in_fp32", "reorder_and_upcast_attn", "scale_attention_softmax_in_fp32"),
    *("output_router_logits", "router_aux_loss_coef", "router_jitter_noise"),
}
_ROTARY = {
    *("hidden_act", "hidden_size", "intermediate_size", "max_position_embeddings", "num_attention_heads"),
    *("num_hidden_layers", "num_key_value_heads", "rope_parameters", "tie_word_embeddings", "vocab_size"),
}
_LLAMA = _ROTARY | {
    *("attention_bias", "head_dim", "layer_types", "max_window_layers", "mlp_bias", "rms_norm_eps"),
    *("sliding_window", "use_sliding_window"),
}
_GPT = {
    *("activation_function", "add_cross_attention", "layer_norm_epsilon", "n_embd", "n_head", "n_inner", "n_layer"),
    *("n_positions", "scale_attn_weights", "tie_word_embeddings", "vocab_size"),
}
_MIXTURE = _LLAMA | {"num_experts", "num_experts_per_tok", "num_local_experts"}
_QWEN3_MOE = _MIXTURE | {"decoder_sparse_step", "mlp_only_layers", "moe_intermediate_size", "norm_topk_prob"}
_QWEN3_NEXT = _QWEN3_MOE | {
    *("linear_conv_kernel_dim", "linear_key_head_dim", "linear_num_key_heads", "linear_num_value_heads"),
    *("linear_value_head_dim", "shared_expert_intermediate_size"),
}
_GEMMA = _LLAMA | {"final_logit_softcapping", "hidden_activation", "use_bidirectional_attention"}
_GEMMA2 = _GEMMA | {"attn_logit_softcapping", "query_pre_attn_scalar"}
_GEMMA4 = _GEMMA | {
    *("attention_k_eq_v", "enable_moe_block", "hidden_size_per_layer_input", "moe_intermediate_size", "num_experts"),
    *("num_kv_shared_layers", "top_k_experts", "use_double_wide_mlp", "vocab_size_per_layer_input"),
}
_GEMMA_GELU = {"gelu_pytorch_tanh"}
READERS = {
    "llama": Reader(layers.llama, _LLAMA, {"silu"}),
    "mistral": Reader(layers.mistral, _LLAMA, {"silu"}),
    **dict.fromkeys(("qwen2", "qwen3"), Reader(layers.qwen, _LLAMA, {"silu"})),
    **dict.fromkeys(("qwen2_vl_text", "qwen2_5_vl_text", "qwen3_vl_text"), Reader(layers.qwen, _LLAMA, {"silu"})),
    **dict.fromkeys(
        ("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"), Reader(layers.qwen3_next, _QWEN3_NEXT, {"silu"})
    ),
    "mixtral": Reader(layers.mixtral, _MIXTURE, {"silu"}),
    "qwen3_moe": Reader(layers.qwen3_moe, _QWEN3_MOE, {"silu"}),
    "gpt_oss": Reader(layers.gpt_oss, _MIXTURE | {"swiglu_alpha", "swiglu_limit"}, {"silu"}),
    "gemma2": Reader(layers.gemma2, _GEMMA2, _GEMMA_GELU, scales_embedding=True),
    "gemma3_text": Reader(layers.gemma2, _GEMMA2, _GEMMA_GELU, scales_embedding=True),
    "gemma4_text": Reader(layers.gemma4, _GEMMA4, _GEMMA_GELU, scales_embedding=True),
    "phi3": Reader(
        layers.mistral, _ROTARY | {"original_max_position_embeddings", "rms_norm_eps", "sliding_window"}, {"silu"}
    ),
    "phi": Reader(layers.phi, _ROTARY | {"layer_norm_eps", "qk_layernorm"}),
    "starcoder2": Reader(layers.starcoder2, _ROTARY | {"norm_epsilon", "sliding_window", "use_bias"}),
    "gpt_neox": Reader(layers.gpt_neox, _ROTARY | {"attention_bias", "layer_norm_eps", "use_parallel_residual"}),
    "gpt2": Reader(layers.gpt2, _GPT | {"scale_attn_by_inverse_layer_idx"}),
    "gpt_bigcode": Reader(layers.gpt2, _GPT | {"multi_query"}),
}
# Given no image, these vision-language models are the decoder that lies in this module of theirs.
TEXT_MODELS = {
    **dict.fromkeys(("gemma3", "gemma4", "mistral3", "internvl"), "language_model"),
    **dict.fromkeys(("llava", "llava_next", "llava_onevision"), "language_model"),
    **dict.fromkeys(("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_5", "qwen3_5_moe"), "language_model"),
    **dict.fromkeys(("idefics3", "smolvlm"), "text_model"),
}


def fused_unsupported_reason(config: Config) -> str | None:
    """Why this model has no description. `config` holds the fields that its own config class declares."""
    if (reader := READERS.get(config["model_type"])) is None:
        return f"it knows only {', '.join(READERS)}"
    if unknown := sorted(config.keys() - reader.fields - _IRRELEVANT_FIELDS):
        return f"it does not know the config field {unknown[0]!r}"
    if layers.activation_name(config) not in reader.activations:
        return f"the activation is {layers.activation_name(config)!r}"
    if config.get("use_bidirectional_attention") in (True, "all"):
        return "its attention is not causal"
    for rope in all_rope_parameters(config):
        if rope.get("rope_type") not in SCALINGS:
            return f"it does not know the RoPE parameters {rope}"
    return None


def declared_unsupported_reason(whole: Any) -> str | None:
    """The same for an instance of a transformers config class."""
    config = whole.text_config if whole.model_type in TEXT_MODELS else whole
    declared, values = {"model_type", *vars(type(config)).get("__annotations__", ())}, config.to_dict()
    return fused_unsupported_reason({name: values.get(name) for name in declared})


def stated_decoder(whole: Config) -> Config:
    """The part of a config.json that is the decoder's, with its `model_type`."""
    kind = whole.get("model_type", "")
    if kind not in TEXT_MODELS:
        return whole
    config = whole.get("text_config") or whole
    if config.get("model_type") in READERS or f"{kind}_text" not in READERS:
        return config
    return {**config, "model_type": f"{kind}_text"}


def stated_unsupported_reason(whole: Config) -> str | None:
    """The same, as far as a config.json shows it without transformers' defaults."""
    config = stated_decoder(whole)
    if (reader := READERS.get(config.get("model_type", ""))) is None:
        return f"it knows only {', '.join(READERS)}"
    if layers.activation_name(config) not in (*reader.activations, str(None)):
        return f"the activation is {layers.activation_name(config)!r}"
    for rope in all_rope_parameters(config) or [config.get("rope_scaling") or {}]:
        # transformers renames the last two.
        if (kind := rope.get("rope_type") or rope.get("type") or "default") not in (*SCALINGS, "mrope", "su"):
            return f"it has no {kind!r} RoPE scaling"
    return None


def describe(whole: Config) -> Description:
    """The config has transformers' defaults filled in, and its decoder has no `fused_unsupported_reason`."""
    text_model = TEXT_MODELS.get(whole["model_type"], "")
    config = whole["text_config"] if text_model else whole
    reader, count = READERS[config["model_type"]], config.get("n_layer") or config["num_hidden_layers"]
    described = tuple(reader.layer(config, index) for index in range(count))
    return Description(
        config["model_type"],
        described,
        described[-1].norm,
        tied=bool(whole.get("tie_word_embeddings") or config.get("tie_word_embeddings")),
        embedding_scale=config["hidden_size"] ** 0.5 if reader.scales_embedding else 1.0,
        logit_softcap=config.get("final_logit_softcapping") if reader.scales_embedding else None,
        per_layer_input_width=config.get("hidden_size_per_layer_input") or 0,
        text_model=text_model,
        pad_token_id=config.get("pad_token_id") or 0,
        deepstack=len(whole["vision_config"]["deepstack_visual_indexes"]) if whole["model_type"] == "qwen3_vl" else 0,
    )
