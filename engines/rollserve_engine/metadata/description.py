"""What a decoder computes, read from its config. `modeling` builds the fused runner's forward from this.

The widths of the matrices are not here: they come from the weights, which may be one rank's shard.
"""

from collections.abc import Callable, Set
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import NamedTuple

from .architectures import Config
from .rope import SCALINGS, Rope, read_rope


class Activation(Enum):
    GATED_SILU = auto()
    GELU = auto()
    TANH_GELU = auto()


@dataclass(frozen=True)
class Norm:
    epsilon: float
    centered: bool = False  # LayerNorm, and not RMSNorm


@dataclass(frozen=True)
class Attention:
    head_width: int
    scale: float
    rope: Rope | None = None
    window: int | None = None
    head_norms: bool = False  # of the queries and the keys
    interleaved: bool = False  # Each head's query, key and value lie together in one matrix.


@dataclass(frozen=True)
class Layer:
    norm: Norm
    attention: Attention
    activation: Activation
    parallel: bool = False  # The MLP reads the layer's input, and not what the attention has added to it.


@dataclass(frozen=True)
class Description:
    model_type: str
    layers: tuple[Layer, ...]
    final_norm: Norm
    tied: bool  # The head is the embedding, unless the weights hold another.


_GELUS = {"gelu": Activation.GELU} | dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), Activation.TANH_GELU)


def _activation_name(config: Config) -> str:
    return str(config.get("hidden_act") or config.get("activation_function"))


def _rotary_attention(config: Config, *, may_be_partial: bool = False) -> Attention:
    width = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    share = config["rope_parameters"].get("partial_rotary_factor", 1.0) if may_be_partial else 1.0
    return Attention(width, width**-0.5, read_rope(config, int(width * share)))


def _llama(config: Config, index: int) -> Layer:
    return Layer(Norm(config["rms_norm_eps"]), _rotary_attention(config), Activation.GATED_SILU)


def _mistral(config: Config, index: int) -> Layer:
    attention = _rotary_attention(config, may_be_partial=config["model_type"] == "phi3")
    return replace(_llama(config, index), attention=replace(attention, window=config["sliding_window"]))


def _qwen(config: Config, index: int) -> Layer:
    window = config["sliding_window"] if config["layer_types"][index] == "sliding_attention" else None
    attention = replace(_rotary_attention(config), window=window, head_norms=config["model_type"] == "qwen3")
    return replace(_llama(config, index), attention=attention)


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


# The fields of a config that do not bear on a forward at all.
_IRRELEVANT_FIELDS = {
    *("bos_token_id", "eos_token_id", "initializer_range", "model_type", "pad_token_id", "pretraining_tp"),
    *("attention_dropout", "classifier_dropout", "embedding_dropout", "hidden_dropout", "residual_dropout"),
    *("attn_pdrop", "embd_pdrop", "resid_pdrop", "is_decoder", "use_cache"),
    *("summary_activation", "summary_first_dropout", "summary_proj_to_labels", "summary_type", "summary_use_proj"),
    *("attention_softmax_in_fp32", "reorder_and_upcast_attn", "scale_attention_softmax_in_fp32"),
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
READERS = {
    "llama": Reader(_llama, _LLAMA, {"silu"}),
    "mistral": Reader(_mistral, _LLAMA, {"silu"}),
    "qwen2": Reader(_qwen, _LLAMA, {"silu"}),
    "qwen3": Reader(_qwen, _LLAMA, {"silu"}),
    "phi3": Reader(
        _mistral, _ROTARY | {"original_max_position_embeddings", "rms_norm_eps", "sliding_window"}, {"silu"}
    ),
    "phi": Reader(_phi, _ROTARY | {"layer_norm_eps", "qk_layernorm"}),
    "starcoder2": Reader(_starcoder2, _ROTARY | {"norm_epsilon", "sliding_window", "use_bias"}),
    "gpt_neox": Reader(_gpt_neox, _ROTARY | {"attention_bias", "layer_norm_eps", "use_parallel_residual"}),
    "gpt2": Reader(_gpt2, _GPT | {"scale_attn_by_inverse_layer_idx"}),
    "gpt_bigcode": Reader(_gpt2, _GPT | {"multi_query"}),
}


def fused_unsupported_reason(config: Config) -> str | None:
    """Why this model has no description. `config` holds the fields that its own config class declares."""
    if (reader := READERS.get(config["model_type"])) is None:
        return f"it knows only {', '.join(READERS)}"
    if unknown := sorted(config.keys() - reader.fields - _IRRELEVANT_FIELDS):
        return f"it does not know the config field {unknown[0]!r}"
    if _activation_name(config) not in reader.activations:
        return f"the activation is {_activation_name(config)!r}"
    if (rope := config.get("rope_parameters")) and rope.get("rope_type") not in SCALINGS:
        return f"it does not know the RoPE parameters {rope}"
    return None


def describe(config: Config) -> Description:
    """`config` has transformers' defaults filled in, and no `fused_unsupported_reason`."""
    read, count = READERS[config["model_type"]].layer, config.get("n_layer") or config["num_hidden_layers"]
    layers = tuple(read(config, index) for index in range(count))
    return Description(config["model_type"], layers, layers[-1].norm, bool(config.get("tie_word_embeddings")))
