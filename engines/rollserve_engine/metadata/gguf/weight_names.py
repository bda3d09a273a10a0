"""Where each weight of a transformers checkpoint lies in a GGUF file, and what the converter did to it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from ..architectures import Config
from .contents import Contents
from .header import StoredTensor
from .shape import Shape

EXPERT = "{expert}"
QKV = ("attn_q", "attn_k", "attn_v")


@dataclass(frozen=True)
class Weight:
    """Some rows of a stored tensor. If its name has `EXPERT`, it is a stack of one matrix for each."""

    tensor: StoredTensor
    rows: range
    # The converter has reordered the rows. To undo that, view them in this shape and swap the two middle axes.
    swap: tuple[int, int, int, int] | None = None
    transposed: bool = False
    added: int = 0  # by the converter, to every value


@dataclass(frozen=True)
class Names:
    """transformers' name for each of GGUF's modules."""

    outer: Mapping[str, str]
    layers: str
    layer: Mapping[str, str]
    biased: tuple[str, ...] = ()  # These have a bias, whatever the config says.
    bias_fields: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # These have one if the field is true.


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


_NAMES = {
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "mixtral": _renamed(_LLAMA, _MLP, **_experts("block_sparse_moe", "w1", "w3", "w2")),
    "qwen2": replace(_LLAMA, biased=QKV),
    "qwen3": _renamed(_LLAMA, (), **_HEAD_NORMS),
    "qwen3_moe": _renamed(_LLAMA, _MLP, **_HEAD_NORMS, **_experts("mlp", "gate_proj", "up_proj", "down_proj")),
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


def _shapes(shape: Shape, model_type: str) -> dict[str, tuple[int, ...]]:
    width, mlp = shape.width, shape.mlp_width
    queries, keys = shape.heads * shape.head_width, shape.kv_heads * shape.head_width
    return {
        **dict.fromkeys((*_NORMS, "post_attention_norm", "post_ffw_norm"), (width,)),
        **dict.fromkeys(_HEAD_NORMS, (shape.head_width,)),
        **dict.fromkeys(("token_embd", "output"), (shape.vocabulary, width)),
        **dict.fromkeys(("attn_k", "attn_v"), (keys, width)),
        **dict.fromkeys(("ffn_gate_exps", "ffn_up_exps"), (shape.experts, mlp, width)),
        "position_embd": (shape.context, width),
        "attn_q": (queries, width),
        "attn_qkv": (queries + 2 * keys, width),
        "attn_output": (width, queries),
        "ffn_gate": (mlp, width),
        "ffn_up": (2 * mlp if model_type == "phi3" else mlp, width),
        "ffn_down": (width, mlp),
        "ffn_gate_inp": (shape.experts, width),
        "ffn_down_exps": (shape.experts, width, mlp),
    }


def _swap(architecture: str, module: str, shape: Shape) -> tuple[int, int, int, int] | None:
    if architecture == "llama" and module in ("attn_q", "attn_k"):  # RoPE turns neighbours there, and not halves.
        return shape.heads if module == "attn_q" else shape.kv_heads, shape.head_width // 2, 2, 1
    if architecture == "gptneox" and module == "attn_qkv":  # transformers keeps each head's three parts together.
        return 1, 3, shape.heads, shape.head_width
    return None


def _modules(names: Names, layers: int, tied: bool) -> Iterator[tuple[str, str, str]]:
    """Each one's prefix and name in the file, and its whole name in a checkpoint."""
    yield from (("", module, name) for module, name in names.outer.items() if not (tied and module == "output"))
    for index in range(layers):
        yield from ((f"blk.{index}.", module, f"{names.layers}.{index}.{name}") for module, name in names.layer.items())


def locate_weights(contents: Contents, shape: Shape, config: Config) -> dict[str, Weight]:
    model_type = config["model_type"]
    names, shapes = _NAMES[model_type], _shapes(shape, model_type)
    biased = {*names.biased, *(one for key, modules in names.bias_fields.items() if config.get(key) for one in modules)}
    weights = {}
    for prefix, module, name in _modules(names, shape.layers, config["tie_word_embeddings"]):
        stored, start = module, 0
        if module in QKV and f"{prefix}attn_qkv.weight" in contents.tensors:
            stored, start = "attn_qkv", sum(shapes[before][0] for before in QKV[: QKV.index(module)])
        is_matrix = len(shapes[module]) > 1
        rows = range(start, start + shapes[module][-2 if is_matrix else 0])
        swap = _swap(contents.architecture, module, shape)
        weights[f"{name}.weight"] = Weight(
            contents.tensor(f"{prefix}{stored}.weight", shapes[stored]),
            rows,
            swap,
            transposed=model_type == "gpt2" and is_matrix and bool(prefix),  # Its layers are Conv1D modules.
            added=int(model_type.startswith("gemma") and not is_matrix),
        )
        if module in biased:
            weights[f"{name}.bias"] = Weight(contents.tensor(f"{prefix}{stored}.bias", shapes[stored][:1]), rows, swap)
    for tensor in contents.tensors.values():
        if len(tensor.shape) == 1 and tensor.type.scheme:
            raise contents.unsupported(f"a vector in {tensor.type.name}")
    return weights
