"""Reads one `Layer` from the config of each family. Each function takes the config and the layer's index."""

from dataclasses import replace

from .architectures import Config
from .description import Activation, Attention, ClampedSwiglu, DeltaNet, Experts, Layer, Norm
from .rope import read_rope

GELUS = {"gelu": Activation.GELU} | dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), Activation.TANH_GELU)


def activation_name(config: Config) -> str:
    return str(config.get("hidden_activation") or config.get("hidden_act") or config.get("activation_function"))


def _rotary_attention(config: Config, *, may_be_partial: bool = False) -> Attention:
    width = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    share = config["rope_parameters"].get("partial_rotary_factor", 1.0) if may_be_partial else 1.0
    return Attention(width, width**-0.5, read_rope(config, int(width * share)))


def llama(config: Config, index: int) -> Layer:
    return Layer(Norm(config["rms_norm_eps"]), _rotary_attention(config), Activation.GATED_SILU)


def mistral(config: Config, index: int) -> Layer:
    attention = _rotary_attention(config, may_be_partial=config["model_type"] == "phi3")
    return replace(llama(config, index), attention=replace(attention, window=config["sliding_window"]))


def _window(config: Config, index: int) -> int | None:
    types = config.get("layer_types")
    return config["sliding_window"] if types and types[index] == "sliding_attention" else None


def qwen(config: Config, index: int) -> Layer:
    head_norms = config["model_type"].startswith("qwen3")
    attention = replace(_rotary_attention(config), window=_window(config, index), head_norms=head_norms)
    return replace(llama(config, index), attention=attention)


def mixtral(config: Config, index: int) -> Layer:
    return replace(mistral(config, index), experts=Experts(config["num_experts_per_tok"]))


def _qwen_experts(config: Config, index: int) -> Experts | None:
    has_any = config.get("num_experts") or config.get("num_local_experts")
    if not has_any or index in config.get("mlp_only_layers", ()) or (index + 1) % config.get("decoder_sparse_step", 1):
        return None
    shared = "shared_expert_intermediate_size" in config
    return Experts(config["num_experts_per_tok"], config.get("norm_topk_prob", True), shared)


def qwen3_moe(config: Config, index: int) -> Layer:
    attention = replace(_rotary_attention(config), window=config["sliding_window"], head_norms=True)
    return replace(llama(config, index), attention=attention, experts=_qwen_experts(config, index))


def qwen3_next(config: Config, index: int) -> Layer:
    attention: Attention | DeltaNet
    if config["layer_types"][index] == "linear_attention":
        sizes = ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim")
        key_heads, value_heads, key_width, value_width = (config[f"linear_{size}"] for size in sizes)
        attention = DeltaNet(key_heads, value_heads, key_width, value_width, config["rms_norm_eps"])
    else:
        attention = replace(_rotary_attention(config, may_be_partial=True), head_norms=True, output_gate=True)
    norm = Norm(config["rms_norm_eps"], offset=1)
    return Layer(norm, attention, Activation.GATED_SILU, experts=_qwen_experts(config, index))


def gpt_oss(config: Config, index: int) -> Layer:
    attention = replace(_rotary_attention(config), window=_window(config, index), sinks=True)
    activation = ClampedSwiglu(config["swiglu_alpha"], config["swiglu_limit"])
    return Layer(Norm(config["rms_norm_eps"]), attention, activation, experts=Experts(config["num_experts_per_tok"]))


def _gemma_attention(config: Config, index: int) -> Attention:
    """Each type of layer may have its own RoPE, and each layer its own width of heads."""
    ropes, by_layer = config["rope_parameters"], config.get("per_layer_config") or {}
    own: Config = next((fields for key, fields in by_layer.items() if int(key) == index), {})
    attention = _rotary_attention({**config, **own, "rope_parameters": ropes.get(config["layer_types"][index], ropes)})
    return replace(attention, window=_window(config, index), head_norms=config["model_type"] != "gemma2")


def gemma2(config: Config, index: int) -> Layer:
    # Gemma 3's config has the field too, and its attention does not read it.
    softcap = config["attn_logit_softcapping"] if config["model_type"] == "gemma2" else None
    attention = replace(_gemma_attention(config, index), scale=config["query_pre_attn_scalar"] ** -0.5, softcap=softcap)
    attention = replace(attention, bidirectional=config["model_type"] != "gemma2")
    return Layer(Norm(config["rms_norm_eps"], offset=1), attention, Activation.GATED_GELU)


def gemma4(config: Config, index: int) -> Layer:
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


def starcoder2(config: Config, index: int) -> Layer:
    attention = replace(_rotary_attention(config), window=config["sliding_window"])
    return Layer(Norm(config["norm_epsilon"], centered=True), attention, GELUS[activation_name(config)])


def phi(config: Config, index: int) -> Layer:
    attention = replace(_rotary_attention(config, may_be_partial=True), head_norms=config["qk_layernorm"])
    norm = Norm(config["layer_norm_eps"], centered=True)
    return Layer(norm, attention, GELUS[activation_name(config)], parallel=True)


def gpt_neox(config: Config, index: int) -> Layer:
    attention = replace(_rotary_attention({**config, "head_dim": None}, may_be_partial=True), interleaved=True)
    norm = Norm(config["layer_norm_eps"], centered=True)
    return Layer(norm, attention, GELUS[activation_name(config)], parallel=config["use_parallel_residual"])


def gpt2(config: Config, index: int) -> Layer:
    width = config["n_embd"] // config["n_head"]
    scale = width**-0.5 if config["scale_attn_weights"] else 1.0
    if config["model_type"] == "gpt2":
        attention = Attention(width, scale / (index + 1 if config["scale_attn_by_inverse_layer_idx"] else 1))
    else:
        attention = Attention(width, scale, interleaved=not config["multi_query"])
    return Layer(Norm(config["layer_norm_epsilon"], centered=True), attention, GELUS[activation_name(config)])
