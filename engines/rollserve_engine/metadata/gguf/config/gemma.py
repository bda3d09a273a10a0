"""Gemma 2, 3 and 4."""

from ..contents import Contents
from ..header import INTEGERS
from ..shape import KV_HEADS, MLP_WIDTH, Shape
from .fields import FULL, RMS_EPSILON, SLIDING, WINDOW, WINDOW_PATTERN, Fields, layer_types, like_llama, read_experts
from .rope import DEFAULT_BASE, read_proportional_rope

# Gemma's 27B models scale their queries otherwise than the rest. No key says so: llama.cpp too counts the layers.
GEMMA2_27B_LAYERS, GEMMA3_27B_LAYERS = 46, 62


def _like_gemma2(contents: Contents, shape: Shape, window: int, period: int, is_27b: bool) -> Fields:
    window = contents.integer(WINDOW, window)
    return like_llama(contents, shape) | {
        "sliding_window": window or shape.context,
        "layer_types": layer_types(contents, shape, WINDOW_PATTERN, period, SLIDING if window else FULL),
        "query_pre_attn_scalar": shape.width // shape.heads if is_27b else shape.head_width,
    }


def _sliding_rope(contents: Contents) -> Fields:
    return {"rope_type": "default", "rope_theta": contents.number(".rope.freq_base_swa", 0) or DEFAULT_BASE}


def gemma2(contents: Contents, shape: Shape) -> Fields:
    fields = _like_gemma2(contents, shape, 4096, 2, shape.layers == GEMMA2_27B_LAYERS)
    contents.allow(".rope.freq_base_swa", fields["rope_parameters"]["rope_theta"])
    fields["attn_logit_softcapping"] = contents.number(".attn_logit_softcapping", 50) or None
    fields["final_logit_softcapping"] = contents.number(".final_logit_softcapping", 30) or None
    return fields | {"model_type": "gemma2"}


def gemma3(contents: Contents, shape: Shape) -> Fields:
    fields = _like_gemma2(contents, shape, 0, 6, shape.layers == GEMMA3_27B_LAYERS)
    fields["rope_parameters"] = {FULL: fields["rope_parameters"], SLIDING: _sliding_rope(contents)}
    fields["final_logit_softcapping"] = contents.number(".final_logit_softcapping", 0) or None
    return fields | {"model_type": "gemma3_text"}


def _sizes(contents: Contents, shape: Shape, key: str, only: int) -> list[int]:
    return contents.for_each_layer(key, INTEGERS, shape.layers) if contents.is_list(key) else [only] * shape.layers


def _gemma4_heads(contents: Contents, shape: Shape, types: list[str]) -> Fields:
    """The keys without `_swa` are for the layers that attend to everything."""
    width = contents.size(".attention.key_length_swa")
    contents.allow(".attention.value_length_swa", width)
    contents.allow(".rope.dimension_count_swa", width)
    first_full = f"blk.{types.index(FULL)}"
    keys_are_values = not {f"{first_full}.attn_v.weight", f"{first_full}.attn_qkv.weight"} & contents.tensors.keys()
    counts = _sizes(contents, shape, KV_HEADS, shape.kv_heads)
    by_type = dict(zip(types, counts, strict=True))
    sliding, full = by_type.get(SLIDING, by_type[FULL]), by_type[FULL]
    if counts != [by_type[kind] for kind in types] or (sliding != full and not keys_are_values):
        raise contents.unsupported("a number of key-value heads for each layer in a pattern that is not Gemma 4's")
    shape.check_heads(contents, sliding, width)
    shape.check_heads(contents, full, shape.head_width)
    return {
        "head_dim": width,
        "global_head_dim": shape.head_width,
        "num_key_value_heads": sliding,
        "num_global_key_value_heads": full,
        "attention_k_eq_v": keys_are_values,
    }


def _gemma4_sharing(contents: Contents, shape: Shape, types: list[str]) -> Fields:
    """The last layers may read earlier ones' keys and values, and then may have an MLP of twice the width."""
    shared = contents.integer(".attention.shared_kv_layers", 0)
    own = max(shape.layers - shared, 0)
    if set(types[:own]) != set(types):
        raise contents.damaged(f"its last {shared} layers are to share keys and values that no layer before them has")
    widths, plain = _sizes(contents, shape, MLP_WIDTH, shape.mlp_width), [shape.mlp_width] * shape.layers
    if widths not in (plain, plain[:own] + [2 * shape.mlp_width] * shared):
        raise contents.unsupported("a width of the MLP for each layer in a pattern that is not Gemma 4's")
    return {"num_kv_shared_layers": shared, "use_double_wide_mlp": widths != plain}


def gemma4(contents: Contents, shape: Shape) -> Fields:
    types = layer_types(contents, shape, WINDOW_PATTERN, 6)
    if types[-1] != FULL:  # transformers would change it.
        raise contents.unsupported("a gemma4 model whose last layer has a sliding window")
    fields = _gemma4_heads(contents, shape, types) | _gemma4_sharing(contents, shape, types)
    if shape.experts:
        top_k = read_experts(contents, shape)["num_experts_per_tok"]
        fields |= {"num_experts": shape.experts, "top_k_experts": top_k, "moe_intermediate_size": shape.expert_width}
    return fields | {
        "model_type": "gemma4_text",
        "hidden_size": shape.width,
        "intermediate_size": shape.mlp_width,
        "num_hidden_layers": shape.layers,
        "num_attention_heads": shape.heads,
        "max_position_embeddings": shape.context,
        "rms_norm_eps": contents.number(RMS_EPSILON),
        "rope_parameters": {FULL: read_proportional_rope(contents, shape), SLIDING: _sliding_rope(contents)},
        "sliding_window": contents.size(WINDOW),
        "layer_types": types,
        "final_logit_softcapping": contents.number(".final_logit_softcapping", 0) or None,
        "hidden_size_per_layer_input": contents.integer(".embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": shape.vocabulary,
        "enable_moe_block": bool(shape.experts),
    }
