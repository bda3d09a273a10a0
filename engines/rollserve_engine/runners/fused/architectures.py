"""Where each architecture that the fused runner knows keeps the parts of a decoder, by transformers' names."""

from dataclasses import dataclass, replace
from typing import Any


@dataclass(frozen=True)
class Architecture:
    """The attribute names of a decoder's modules. The defaults are Llama's."""

    # In the decoder
    layers: str = "layers"
    final_norm: str = "norm"
    positions: str | None = None  # a learned table, in place of RoPE
    # In a layer
    attention_norm: str = "input_layernorm"
    attention: str = "self_attn"
    mlp_norm: str | None = "post_attention_layernorm"  # None if the MLP shares the attention's
    parallel: bool = False  # The MLP reads the layer's input, and not what the attention has added to it.
    # In its attention
    qkv: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")
    interleaved: bool = False  # Each head's query, key and value lie together.
    head_norms: tuple[str, ...] = ()  # of the queries and the keys
    output: str = "o_proj"
    window_in_config: bool = False  # `sliding_window` is read from the config, not from each attention module.
    # In its MLP
    up: tuple[str, ...] = ("gate_proj", "up_proj")
    down: str = "down_proj"


_GPT2 = Architecture(
    layers="h",
    final_norm="ln_f",
    positions="wpe",
    attention_norm="ln_1",
    attention="attn",
    mlp_norm="ln_2",
    qkv=("c_attn",),
    output="c_proj",
    up=("c_fc",),
    down="c_proj",
)
_ARCHITECTURES = {
    "llama": Architecture(),
    "mistral": Architecture(window_in_config=True),
    "qwen2": Architecture(),
    "qwen3": Architecture(head_norms=("q_norm", "k_norm")),
    "phi3": Architecture(qkv=("qkv_proj",), window_in_config=True, up=("gate_up_proj",)),
    "starcoder2": Architecture(window_in_config=True, up=("c_fc",), down="c_proj"),
    "phi": Architecture(
        final_norm="final_layernorm", mlp_norm=None, parallel=True, output="dense", up=("fc1",), down="fc2"
    ),
    "gpt_neox": Architecture(
        final_norm="final_layer_norm",
        attention="attention",
        qkv=("query_key_value",),
        interleaved=True,
        output="dense",
        up=("dense_h_to_4h",),
        down="dense_4h_to_h",
    ),
    "gpt2": _GPT2,
    "gpt_bigcode": _GPT2,
}


def architecture_of(config: Any) -> Architecture:
    architecture = _ARCHITECTURES[config.model_type]
    if config.model_type == "gpt_neox":
        return replace(architecture, parallel=config.use_parallel_residual)
    if config.model_type == "gpt_bigcode":
        return replace(architecture, interleaved=not config.multi_query)
    if config.model_type == "phi" and config.qk_layernorm:
        return replace(architecture, head_norms=("q_layernorm", "k_layernorm"))
    return architecture
