"""Reads each family's config into a `Description`, and says when a config has something that none can hold."""

from collections.abc import Callable, Set
from dataclasses import replace
from typing import NamedTuple

from .architectures import Config, all_rope_parameters
from .description import Activation, Attention, ClampedSwiglu, DeltaNet, Description, Experts, Layer, Norm
from .rope import SCALINGS, read_rope

_GELUS = {"gelu": Activation.GELU} | dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), Activation.TANH_GELU)


def _activation_name(config: Config) -> str:
    return str(config.get("hidden_activation") or config.get("hidden_act") or config.get("activation_function"))


def _rotary_attention(config: Config, *, may_be_partial: bool = False) -> Attention:
    width = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    share = config["rope_parameters"].get("partial_rotary_factor", 1.0) if may_be_partial else 1.0
    return Attention(width, width**-0.5, read_rope(config, int(width * share)))


def _llama(config: Config, index: int) -> Layer:
    return Layer(Norm(config["rms_norm_eps"]), _rotary_attention(config), Activation.GATED_SILU)


def _mistral(config: Config, index: int) -> Layer:
    attention = _rotary_attention(config, may_be_partial=config["model_type"] == "phi3")
    return replace(_llama(config, index), attention=replace(attention, window=config["sliding_window"]))


def _window(config: Config, index: int) -> int | None:
    types = config.get("layer_types")
    return config["sliding_window"] if types and types[index] == "sliding_attention" else None


def _qwen(config: Config, index: int) -> Layer:
    head_norms = config["model_type"].startswith("qwen3")
    attention = replace(_rotary_attention(config), window=_window(config, index), head_norms=head_norms)
    return replace(_llama(config, index), attention=attention)


def _mixtral(config: Config, index: int) -> Layer:
    return replace(_mistral(config, index), experts=Experts(config["num_experts_per_tok"]))


def _qwen_experts(config: Config, index: int) -> Experts | None:
    has_any = config.get("num_experts") or config.get("num_local_experts")
    if not has_any or index in config.get("mlp_only_layers", ()) or (index + 1) % config.get("decoder_sparse_step", 1):
        return None
    shared = "shared_expert_intermediate_size" in config
    return Experts(config["num_experts_per_tok"], config.get("norm_topk_prob", True), shared)


def _qwen3_moe(config: Config, index: int) -> Layer:
    attention = replace(_rotary_attention(config), window=config["sliding_window"], head_norms=True)
    return replace(_llama(config, index), attention=attention, experts=_qwen_experts(config, index))


def _qwen3_next(config: Config, index: int) -> Layer:
    attention: Attention | DeltaNet
    if config["layer_types"][index] == "linear_attention":
        sizes = ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim")
        key_heads, value_heads, key_width, value_width = (config[f"linear_{size}"] for size in sizes)
        attention = DeltaNet(key_heads, value_heads, key_width, value_width, config["rms_norm_eps"])
    else:
        attention = replace(_rotary_attention(config, may_be_partial=True), head_norms=True, output_gate=True)
    norm = Norm(config["rms_norm_eps"], offset=1)
    return Layer(norm, attention, Activation.GATED_SILU, experts=_qwen_experts(config, index))


def _gpt_oss(config: Config, index: int) -> Layer:
    attention = replace(_rotary_attention(config), window=_window(config, index), sinks=True)
    activation = ClampedSwiglu(config["swiglu_alpha"], config["swiglu_limit"])
    return Layer(Norm(config["rms_norm_eps"]), attention, activation, experts=Experts(config["num_experts_per_tok"]))


def _gemma_attention(config: Config, index: int) -> Attention:
    """Each type of layer may have its own RoPE, and each layer its own width of heads."""
    ropes, by_layer = config["rope_parameters"], config.get("per_layer_config") or {}
    own: Config = next((fields for key, fields in by_layer.items() if int(key) == index), {})
    attention = _rotary_attention({**config, **own, "rope_parameters": ropes.get(config["layer_types"][index], ropes)})
    return replace(attention, window=_window(config, index), head_norms=config["model_type"] != "gemma2")


def _gemma2(config: Config, index: int) -> Layer:
    # Gemma 3's config has the field too, and its attention does not read it.
    softcap = config["attn_logit_softcapping"] if config["model_type"] == "gemma2" else None
    attention = replace(_gemma_attention(config, index), scale=config["query_pre_attn_scalar"] ** -0.5, softcap=softcap)
    attention = replace(attention, bidirectional=config["model_type"] != "gemma2")
    return Layer(Norm(config["rms_norm_eps"], offset=1), attention, Activation.GATED_GELU)


def _gemma4(config: Config, index: int) -> Layer:
    types = config["layer_types"]
    with_keys = len(types) - config["num_kv_shared_layers"]
    source = max((earlier for earlier in range(with_keys) if types[earlier] == types[index]), default=None)
    attention = replace(
        _gemma_attention(config, index),
        scale=1.0,
        value_norm=True,
        values_from_keys=config["attention_k_eq_v"] and types[index] != "sliding_attention",
        shared_with=source if index >= with_keys else None,
        bidirectional=config["use_bidirectional_attention"] == "vision" and types[index] == "sliding_attention",
    )
    experts = Experts(config["top_k_experts"]) if config["enable_moe_block"] else None
    return Layer(Norm(config["rms_norm_eps"]), attention, Activation.GATED_GELU, experts=experts)


def _starcoder2(config: Config, index: int) -> Layer:
    attention = replace(_rotary_attention(config), window=config["sliding_window"])
    return Layer(Norm(config["norm_epsilon"], centered=True), attention, _GELUS[_activation_name(config)])


def _phi(config: Config, index: int) -> Layer:
    attention = replace(_rotary_attention(config, may_be_partial=True), head_norms=config["qk_layernorm"])
    norm = Norm(config["layer_norm_eps"], centered=True)
    return Layer(norm, attention, _GELUS[_activation_name(config)], parallel=True)


def _gpt_neox(config: Config, index: int) -> Layer:
    attention = replace(_rotary_attention({**config, "head_dim": None}, may_be_partial=True), interleaved=True)
    norm = Norm(config["layer_norm_eps"], centered=True)
    return Layer(norm, attention, _GELUS[_activation_name(config)], parallel=config["use_parallel_residual"])


def _gpt2(config: Config, index: int) -> Layer:
    width = config["n_embd"] // config["n_head"]
    scale = width**-0.5 if config["scale_attn_weights"] else 1.0
    if config["model_type"] == "gpt2":
        attention = Attention(width, scale / (index + 1 if config["scale_attn_by_inverse_layer_idx"] else 1))
    else:
        attention = Attention(width, scale, interleaved=not config["multi_query"])
    return Layer(Norm(config["layer_norm_epsilon"], centered=True), attention, _GELUS[_activation_name(config)])


class Reader(NamedTuple):
    layer: Callable[[Config, int], Layer]
    fields: Set[str]  # those of the config that it honours
    activations: Set[str] = _GELUS.keys()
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
    "llama": Reader(_llama, _LLAMA, {"silu"}),
    "mistral": Reader(_mistral, _LLAMA, {"silu"}),
    **dict.fromkeys(("qwen2", "qwen3"), Reader(_qwen, _LLAMA, {"silu"})),
    **dict.fromkeys(("qwen2_vl_text", "qwen2_5_vl_text", "qwen3_vl_text"), Reader(_qwen, _LLAMA, {"silu"})),
    **dict.fromkeys(("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"), Reader(_qwen3_next, _QWEN3_NEXT, {"silu"})),
    "mixtral": Reader(_mixtral, _MIXTURE, {"silu"}),
    "qwen3_moe": Reader(_qwen3_moe, _QWEN3_MOE, {"silu"}),
    "gpt_oss": Reader(_gpt_oss, _MIXTURE | {"swiglu_alpha", "swiglu_limit"}, {"silu"}),
    "gemma2": Reader(_gemma2, _GEMMA2, _GEMMA_GELU, scales_embedding=True),
    "gemma3_text": Reader(_gemma2, _GEMMA2, _GEMMA_GELU, scales_embedding=True),
    "gemma4_text": Reader(_gemma4, _GEMMA4, _GEMMA_GELU, scales_embedding=True),
    "phi3": Reader(
        _mistral, _ROTARY | {"original_max_position_embeddings", "rms_norm_eps", "sliding_window"}, {"silu"}
    ),
    "phi": Reader(_phi, _ROTARY | {"layer_norm_eps", "qk_layernorm"}),
    "starcoder2": Reader(_starcoder2, _ROTARY | {"norm_epsilon", "sliding_window", "use_bias"}),
    "gpt_neox": Reader(_gpt_neox, _ROTARY | {"attention_bias", "layer_norm_eps", "use_parallel_residual"}),
    "gpt2": Reader(_gpt2, _GPT | {"scale_attn_by_inverse_layer_idx"}),
    "gpt_bigcode": Reader(_gpt2, _GPT | {"multi_query"}),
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
    if _activation_name(config) not in reader.activations:
        return f"the activation is {_activation_name(config)!r}"
    if config.get("use_bidirectional_attention") in (True, "all"):
        return "its attention is not causal"
    for rope in all_rope_parameters(config):
        if rope.get("rope_type") not in SCALINGS:
            return f"it does not know the RoPE parameters {rope}"
    return None


def describe(whole: Config) -> Description:
    """The config has transformers' defaults filled in, and its decoder has no `fused_unsupported_reason`."""
    text_model = TEXT_MODELS.get(whole["model_type"], "")
    config = whole["text_config"] if text_model else whole
    reader, count = READERS[config["model_type"]], config.get("n_layer") or config["num_hidden_layers"]
    layers = tuple(reader.layer(config, index) for index in range(count))
    return Description(
        config["model_type"],
        layers,
        layers[-1].norm,
        tied=bool(whole.get("tie_word_embeddings") or config.get("tie_word_embeddings")),
        embedding_scale=config["hidden_size"] ** 0.5 if reader.scales_embedding else 1.0,
        logit_softcap=config.get("final_logit_softcapping") if reader.scales_embedding else None,
        per_layer_input_width=config.get("hidden_size_per_layer_input") or 0,
        text_model=text_model,
        pad_token_id=config.get("pad_token_id") or 0,
        deepstack=len(whole["vision_config"]["deepstack_visual_indexes"]) if whole["model_type"] == "qwen3_vl" else 0,
    )
