"""The shape that each module's weight must have in a file, in torch's order."""

from dataclasses import replace

from ...architectures import Config
from ..config.fields import FULL
from ..shape import Shape
from .delta_net import DeltaNet
from .names import GATE_UP, HYBRIDS

Shapes = dict[str, tuple[int, ...]]

_NORMS = (
    *("output_norm", "attn_norm", "ffn_norm", "post_attention_norm", "post_ffw_norm"),
    *("pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2", "post_norm"),
)


def _common(shape: Shape, model_type: str) -> Shapes:
    width, mlp, expert = shape.width, shape.mlp_width, shape.expert_width
    attended, keys = shape.heads * shape.head_width, shape.kv_heads * shape.head_width
    queries = 2 * attended if model_type in HYBRIDS else attended  # There each head has a gate too.
    return {
        **dict.fromkeys(_NORMS, (width,)),
        **dict.fromkeys(("attn_q_norm", "attn_k_norm"), (shape.head_width,)),
        **dict.fromkeys(("token_embd", "output"), (shape.vocabulary, width)),
        **dict.fromkeys(("attn_k", "attn_v"), (keys, width)),
        **dict.fromkeys(GATE_UP, (shape.experts, expert, width)),
        "position_embd": (shape.context, width),
        "attn_q": (queries, width),
        "attn_qkv": (queries + 2 * keys, width),
        "attn_output": (width, attended),
        "attn_sinks": (shape.heads,),
        "ffn_gate": (mlp, width),
        "ffn_up": (2 * mlp if model_type == "phi3" else mlp, width),
        "ffn_down": (width, mlp),
        "ffn_gate_inp": (shape.experts, width),
        "ffn_gate_up_exps": (shape.experts, 2 * expert, width),
        "ffn_down_exps": (shape.experts, width, expert),
    }


def _gemma4(shape: Shape, config: Config, index: int) -> Shapes:
    is_full, width, own = config["layer_types"][index] == FULL, shape.width, config["hidden_size_per_layer_input"]
    is_wide = config["use_double_wide_mlp"] and index >= shape.layers - config["num_kv_shared_layers"]
    layer = replace(
        shape,
        head_width=config["global_head_dim" if is_full else "head_dim"],
        kv_heads=config["num_global_key_value_heads" if is_full else "num_key_value_heads"],
        mlp_width=shape.mlp_width * (2 if is_wide else 1),
    )
    return _common(layer, config["model_type"]) | {
        "per_layer_token_embd": (shape.vocabulary, shape.layers * own),
        "per_layer_model_proj": (shape.layers * own, width),
        "per_layer_proj_norm": (own,),
        "inp_gate": (own, width),
        "proj": (width, own),
        "layer_output_scale": (1,),
        "ffn_gate_inp.scale": (width,),
        "ffn_down_exps.scale": (shape.experts,),
    }


def _hybrid(shape: Shape, config: Config, index: int) -> Shapes:
    width, shared, net = shape.width, config.get("shared_expert_intermediate_size", 0), DeltaNet.of(config)
    shapes = _common(shape, config["model_type"]) | {
        **dict.fromkeys(("ffn_gate_shexp", "ffn_up_shexp"), (shared, width)),
        "ffn_down_shexp": (width, shared),
        "ffn_gate_inp_shexp": (1, width),
    }
    if config["layer_types"][index] == FULL:
        return shapes
    return shapes | {
        **dict.fromkeys(("ssm_beta", "ssm_alpha"), (net.value_heads, width)),
        **dict.fromkeys(("ssm_a", "ssm_dt.bias"), (net.value_heads,)),
        "attn_qkv": (2 * net.keys + net.values, width),
        "attn_gate": (net.values, width),
        "ssm_in": (2 * net.keys + 2 * net.values, width),
        "ssm_ba": (2 * net.value_heads, width),
        "ssm_conv1d": (2 * net.keys + net.values, config["linear_conv_kernel_dim"]),
        "ssm_norm": (net.head_width,),
        "ssm_out": (width, net.values),
    }


def shapes_in_layer(shape: Shape, config: Config, index: int) -> Shapes:
    """By module, or by a tensor's whole name where its module does not tell. The outer modules are there too."""
    model_type = config["model_type"]
    if model_type == "gemma4_text":
        return _gemma4(shape, config, index)
    return _hybrid(shape, config, index) if model_type in HYBRIDS else _common(shape, model_type)
