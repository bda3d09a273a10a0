"""transformers' name for each of GGUF's tensors."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from ...architectures import Config
from ..config.fields import FULL
from .weight import EXPERT

QKV = ("attn_q", "attn_k", "attn_v")
HYBRIDS = ("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text")
GATE_UP = ("ffn_gate_exps", "ffn_up_exps")


@dataclass(frozen=True)
class Names:
    """By GGUF's modules. Those that have the same name here are one weight in a checkpoint."""

    outer: Mapping[str, str]
    layers: str
    layer: Mapping[str, str]
    biased: tuple[str, ...] = ()  # These have a bias, whatever the config says.
    bias_fields: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # These have one if the field is true.
    # A layer's tensors that are no module's `weight` or `bias` in a checkpoint. Both names are whole.
    parameters: Mapping[str, str] = field(default_factory=dict)
    skipped: tuple[str, ...] = ()  # A file may have these, and nothing reads them.


def _renamed(names: Names, without: tuple[str, ...] = (), **layer: str) -> Names:
    return replace(names, layer={name: new for name, new in {**names.layer, **layer}.items() if name not in without})


_NORMS, _ATTENTION = ("output_norm", "attn_norm", "ffn_norm"), (*QKV, "attn_qkv", "attn_output")
_MLP = ("ffn_gate", "ffn_up", "ffn_down")
_LLAMA = Names(
    {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"},
    "model.layers",
    {
        "attn_norm": "input_layernorm",
        "ffn_norm": "post_attention_layernorm",
        "attn_output": "self_attn.o_proj",
        "attn_q": "self_attn.q_proj",
        "attn_k": "self_attn.k_proj",
        "attn_v": "self_attn.v_proj",
        "ffn_gate": "mlp.gate_proj",
        "ffn_up": "mlp.up_proj",
        "ffn_down": "mlp.down_proj",
    },
    bias_fields={"attention_bias": _ATTENTION, "mlp_bias": _MLP, "use_bias": (*_ATTENTION, *_MLP)},
)
_HEAD_NORMS = {"attn_q_norm": "self_attn.q_norm", "attn_k_norm": "self_attn.k_norm"}
_GEMMA2 = _renamed(
    _LLAMA,
    post_attention_norm="post_attention_layernorm",
    ffn_norm="pre_feedforward_layernorm",
    post_ffw_norm="post_feedforward_layernorm",
)
_GPT2 = Names(
    {"token_embd": "transformer.wte", "position_embd": "transformer.wpe"}
    | {"output_norm": "transformer.ln_f", "output": "lm_head"},
    "transformer.h",
    {"attn_norm": "ln_1", "attn_qkv": "attn.c_attn", "attn_output": "attn.c_proj"}
    | {"ffn_norm": "ln_2", "ffn_up": "mlp.c_fc", "ffn_down": "mlp.c_proj"},
    biased=(*_NORMS, *_ATTENTION, *_MLP),
)


def _experts(block: str, gate: str, up: str, down: str) -> dict[str, str]:
    matrices = {"ffn_gate_exps": gate, "ffn_up_exps": up, "ffn_down_exps": down}
    return {"ffn_gate_inp": f"{block}.gate"} | {name: f"{block}.experts.{EXPERT}.{to}" for name, to in matrices.items()}


_QWEN_EXPERTS = _experts("mlp", "gate_proj", "up_proj", "down_proj")
_GPT_OSS = replace(
    _renamed(_LLAMA, ("ffn_norm", *_MLP), post_attention_norm="post_attention_layernorm", ffn_gate_inp="mlp.router"),
    biased=("ffn_gate_inp",),
    parameters={
        "attn_sinks.weight": "self_attn.sinks",
        **{f"{module}.weight": "mlp.experts.gate_up_proj" for module in GATE_UP},
        **{f"{module}.bias": "mlp.experts.gate_up_proj_bias" for module in GATE_UP},
        "ffn_down_exps.weight": "mlp.experts.down_proj",
        "ffn_down_exps.bias": "mlp.experts.down_proj_bias",
    },
)

_GEMMA4 = replace(_renamed(_GEMMA2, (), **_HEAD_NORMS), parameters={"layer_output_scale.weight": "layer_scalar"})
_GEMMA4_EXPERTS = {
    "ffn_gate_inp": "router.proj",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
}
_GEMMA4_STACKS = {
    **{f"{module}.weight": "experts.gate_up_proj" for module in GATE_UP},
    "ffn_down_exps.weight": "experts.down_proj",
    "ffn_down_exps.scale": "router.per_expert_scale",
    "ffn_gate_inp.scale": "router.scale",
}
_PER_LAYER_INPUT = {
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
}
_PER_LAYER_EMBEDDING = {
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
}

_HYBRID = _renamed(_LLAMA, ("ffn_norm",), post_attention_norm="post_attention_layernorm", **_HEAD_NORMS)
_DELTA_NET = {"ssm_conv1d": "linear_attn.conv1d", "ssm_norm": "linear_attn.norm", "ssm_out": "linear_attn.out_proj"}
_DECAY = {"ssm_a": "linear_attn.A_log", "ssm_dt.bias": "linear_attn.dt_bias"}
_JOINED_PROJECTIONS = {
    **dict.fromkeys(("attn_qkv", "attn_gate"), "linear_attn.in_proj_qkvz"),
    "ssm_ba": "linear_attn.in_proj_ba",
}
_SEPARATE_PROJECTIONS = {
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_alpha": "linear_attn.in_proj_a",
}
_SHARED_EXPERT = {
    **{f"ffn_{part}_shexp": f"mlp.shared_expert.{part}_proj" for part in ("gate", "up", "down")},
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
}

_NAMES = {
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "mixtral": _renamed(_LLAMA, _MLP, **_experts("block_sparse_moe", "w1", "w3", "w2")),
    "qwen2": replace(_LLAMA, biased=QKV),
    "qwen3": _renamed(_LLAMA, (), **_HEAD_NORMS),
    "qwen3_moe": _renamed(_LLAMA, _MLP, **_HEAD_NORMS, **_QWEN_EXPERTS),
    "gpt_oss": _GPT_OSS,
    "gemma2": _GEMMA2,
    "gemma3_text": _renamed(_GEMMA2, (), **_HEAD_NORMS),
    "phi3": _renamed(_LLAMA, (*QKV, "ffn_gate"), attn_qkv="self_attn.qkv_proj", ffn_up="mlp.gate_up_proj"),
    "phi": replace(
        _renamed(_LLAMA, ("ffn_norm", "ffn_gate"), attn_output="self_attn.dense", ffn_up="mlp.fc1", ffn_down="mlp.fc2"),
        outer={**_LLAMA.outer, "output_norm": "model.final_layernorm"},
        biased=(*_NORMS, *_ATTENTION, *_MLP, "output"),
    ),
    "starcoder2": replace(_renamed(_LLAMA, ("ffn_gate",), ffn_up="mlp.c_fc", ffn_down="mlp.c_proj"), biased=_NORMS),
    "gpt_neox": Names(
        {"token_embd": "gpt_neox.embed_in", "output_norm": "gpt_neox.final_layer_norm", "output": "embed_out"},
        "gpt_neox.layers",
        {"attn_norm": "input_layernorm", "attn_qkv": "attention.query_key_value", "attn_output": "attention.dense"}
        | {"ffn_norm": "post_attention_layernorm", "ffn_up": "mlp.dense_h_to_4h", "ffn_down": "mlp.dense_4h_to_h"},
        biased=(*_NORMS, *_MLP),
        bias_fields={"attention_bias": _ATTENTION},
    ),
    "gpt2": _GPT2,
    "gpt_bigcode": _GPT2,
}


def _gemma4(config: Config, index: int) -> Names:
    names = _GEMMA4
    if index >= config["num_hidden_layers"] - config["num_kv_shared_layers"]:
        unused = ("attn_k", "attn_v", "attn_k_norm")
        names = replace(_renamed(names, unused), skipped=unused)
    elif config["attention_k_eq_v"] and config["layer_types"][index] == FULL:
        names = _renamed(names, ("attn_v",))
    if config["enable_moe_block"]:
        names = _renamed(names, (), **_GEMMA4_EXPERTS)
        names = replace(names, parameters={**names.parameters, **_GEMMA4_STACKS})
    if config["hidden_size_per_layer_input"]:
        names = replace(_renamed(names, (), **_PER_LAYER_INPUT), outer={**names.outer, **_PER_LAYER_EMBEDDING})
    return names


def _hybrid(config: Config, index: int) -> Names:
    names = _HYBRID
    if config["layer_types"][index] != FULL:
        projections = _JOINED_PROJECTIONS if config["model_type"] == "qwen3_next" else _SEPARATE_PROJECTIONS
        names = _renamed(names, (*_ATTENTION, *_HEAD_NORMS))
        names = replace(_renamed(names, (), **_DELTA_NET, **projections), parameters=_DECAY)
    if "num_experts" in config:
        names = _renamed(names, _MLP, **_QWEN_EXPERTS, **_SHARED_EXPERT)
    return names


_BY_LAYER: dict[str, Callable[[Config, int], Names]] = {
    "gemma4_text": _gemma4,
    **dict.fromkeys(HYBRIDS, _hybrid),
}


def names_in_layer(config: Config, index: int) -> Names:
    model_type = config["model_type"]
    return _BY_LAYER[model_type](config, index) if model_type in _BY_LAYER else _NAMES[model_type]
