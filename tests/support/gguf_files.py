"""Writes a transformers model as a GGUF file, by the rules of llama.cpp's converter and with the gguf package."""

import io
import json
import math
import re

import gguf
import numpy as np
import sentencepiece
import torch
import transformers
from gguf import GGMLQuantizationType as Type
from gguf import TokenType

from tests.support.checkpoints import VOCABULARY, byte_level_tokenizer, rope

ARCHITECTURES = {
    **dict.fromkeys(("llama", "mistral", "mixtral"), "llama"),
    **{name: name for name in ("qwen2", "qwen3", "phi3", "starcoder2", "gpt2", "gemma2")},
    "qwen3_moe": "qwen3moe",
    "phi": "phi2",
    "gpt_neox": "gptneox",
    "gpt_bigcode": "starcoder",
    "gemma3_text": "gemma3",
    "gemma4_text": "gemma4",
    "gpt_oss": "gpt-oss",
    "qwen3_next": "qwen3next",
    "qwen3_5_text": "qwen35",
    "qwen3_5_moe_text": "qwen35moe",
}
# Each name in a config, and the key that it becomes.
KEYS = {
    "num_hidden_layers": "block_count",
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "n_inner": "feed_forward_length",
    "moe_intermediate_size": "expert_feed_forward_length",
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
    **dict.fromkeys(("num_local_experts", "num_experts"), "expert_count"),
    **dict.fromkeys(("num_experts_per_tok", "top_k_experts"), "expert_used_count"),
    "num_kv_shared_layers": "attention.shared_kv_layers",
    "hidden_size_per_layer_input": "embedding_length_per_layer_input",
    "linear_conv_kernel_dim": "ssm.conv_kernel",
    "linear_key_head_dim": "ssm.state_size",
    "linear_num_key_heads": "ssm.group_count",
    "linear_num_value_heads": "ssm.time_step_rank",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    **dict.fromkeys(("layer_norm_eps", "layer_norm_epsilon", "norm_epsilon"), "attention.layer_norm_epsilon"),
    "sliding_window": "attention.sliding_window",
    **{name: name for name in ("use_parallel_residual", "attn_logit_softcapping", "final_logit_softcapping")},
}
# The ends of names that the converter changes before it looks them up.
ENDINGS = {".sinks": ".sinks.weight", ".layer_scalar": ".layer_scalar.weight", ".dt_bias": ".dt_proj.bias"}
GEMMA4_SCALES = {"scale": "ffn_gate_inp.scale", "per_expert_scale": "ffn_down_exps.scale"}
NEVER_QUANTIZED = ("position_embd", "ffn_gate_inp", "ssm_conv1d", ".bias")
CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def tiny_configs(width):
    """One of each architecture, and of each kind of RoPE. K types need a `width` that is a multiple of 256."""
    head = width // 4
    plain = {"hidden_size": width, "intermediate_size": 2 * width, "num_hidden_layers": 2, "num_attention_heads": 4}
    grouped = plain | {"num_key_value_heads": 2}
    gpt = {"n_embd": width, "n_inner": 4 * width, "n_layer": 2, "n_head": 4}
    gemma = grouped | {"head_dim": 2 * head, "query_pre_attn_scalar": 2 * head, "sliding_window": 6}
    factors = {
        "short_factor": [1 + index / 8 for index in range(head // 4)],
        "long_factor": [2.0 + index for index in range(head // 4)],
    }
    llama3 = rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=32)
    experts = {"num_local_experts": 4, "num_experts_per_tok": 2}
    # llama.cpp rounds the ends of YaRN's ramp, and gpt-oss does not. With this base they are whole numbers.
    exact_yarn = rope("yarn", rope_theta=10766.0, factor=4.0, original_max_position_embeddings=64, truncate=False)
    alternating = ["sliding_attention", "full_attention"]
    gemma4 = grouped | {"head_dim": head, "global_head_dim": 2 * head, "sliding_window": 6, "layer_types": alternating}
    gemma4 |= {"tie_word_embeddings": False, "final_logit_softcapping": 5.0}
    hybrid = grouped | {"head_dim": 2 * head, "num_hidden_layers": 4, "linear_num_key_heads": 2}
    hybrid |= {"linear_num_value_heads": 8, "linear_key_head_dim": head, "linear_value_head_dim": head}
    # Rounding may change a token's last expert. As the third of four it has little weight.
    shared_expert = {"num_experts": 4, "num_experts_per_tok": 3, "moe_intermediate_size": width}
    shared_expert |= {"shared_expert_intermediate_size": 3 * width}
    return {
        "llama": ("llama", grouped | {"tie_word_embeddings": True}),
        "llama_biases": ("llama", grouped | {"attention_bias": True, "mlp_bias": True, "head_dim": 2 * head}),
        "llama3_rope": ("llama", grouped | llama3),
        "linear_rope": ("llama", grouped | rope("linear", factor=4.0)),
        "mistral": ("mistral", grouped | {"sliding_window": 6}),
        "mixtral": ("mixtral", grouped | experts),
        "qwen2": ("qwen2", grouped | rope("default", rope_theta=1e6)),
        "qwen3": (
            "qwen3",
            grouped | {"head_dim": 2 * head} | rope("yarn", factor=4.0, original_max_position_embeddings=64),
        ),
        "qwen3_moe": ("qwen3_moe", grouped | experts | {"moe_intermediate_size": width, "norm_topk_prob": True}),
        "phi": ("phi", plain),
        "phi3": ("phi3", grouped | {"sliding_window": 6}),
        "phi3_longrope": (
            "phi3",
            grouped
            | {"original_max_position_embeddings": 256, "max_position_embeddings": 512}
            | rope("longrope", partial_rotary_factor=0.5, **factors),
        ),
        "starcoder2": ("starcoder2", grouped),
        "gpt_bigcode": ("gpt_bigcode", gpt),
        "gpt_neox": ("gpt_neox", plain),
        "gpt_neox_serial": ("gpt_neox", plain | {"use_parallel_residual": False}),
        "gpt2": ("gpt2", gpt),
        "gemma2": ("gemma2", gemma | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 5.0}),
        "gemma3": (
            "gemma3_text",
            gemma | {"num_hidden_layers": 6, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
        ),
        "gemma4_shared_keys": (
            "gemma4_text",
            gemma4
            | {"num_hidden_layers": 4, "layer_types": alternating * 2}
            | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
            | {"hidden_size_per_layer_input": head, "vocab_size_per_layer_input": VOCABULARY},
        ),
        "gemma4_experts": (
            "gemma4_text",
            gemma4
            | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "hidden_size_per_layer_input": 0}
            | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": width},
        ),
        "gpt_oss": ("gpt_oss", grouped | experts | {"head_dim": 2 * head, "sliding_window": 6} | exact_yarn),
        "qwen3_next": ("qwen3_next", hybrid | shared_expert),
        "qwen3_5": ("qwen3_5_text", hybrid | {"tie_word_embeddings": True}),
        "qwen3_5_moe": ("qwen3_5_moe_text", hybrid | shared_expert),
    }


def tiny_model(name, width=32):
    """Its weights are scaled to the width, so that rounding is not amplified from layer to layer."""
    model_type, options = tiny_configs(width)[name]
    common = {"vocab_size": VOCABULARY, "max_position_embeddings": 256}
    ids = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), 0)
    config = transformers.AutoConfig.for_model(model_type, **common | ids | options)
    eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
    model = transformers.AutoModelForCausalLM.from_config(config, **eager).eval().requires_grad_(False)
    generator = torch.Generator().manual_seed(0)
    scalars = [(name, buffer) for name, buffer in model.named_buffers() if name.endswith("layer_scalar")]
    for name, weight in [*model.named_parameters(), *scalars]:
        noise = torch.randn(weight.shape, generator=generator)
        if name.endswith((".A_log", ".dt_bias", ".sinks", "router.bias", "conv1d.weight")):
            weight.copy_(noise / 2 - 2 * name.endswith(".A_log"))  # A state then lasts for several tokens.
        elif model_type == "gemma4_text" and name.endswith("k_norm.weight"):  # Nothing else scales its attention.
            weight.copy_((1 + noise / 4) / math.sqrt(len(weight)))
        else:
            weight.copy_(noise * 1.25 / math.sqrt(width) if weight.dim() > 1 else weight + noise / 4)
    return model


def byte_level_keys(tokenizer, size, pre="gpt-2"):
    """`size` is the embedding's, to which the vocabulary is padded."""
    document = json.loads(tokenizer.backend_tokenizer.to_str())
    texts = {id: text for text, id in tokenizer.get_vocab().items()}
    types = dict.fromkeys(texts, TokenType.NORMAL)
    for token in document["added_tokens"]:
        types[token["id"]] = TokenType.CONTROL if token["special"] else TokenType.USER_DEFINED
    keys = {
        "model": "gpt2",
        "pre": pre,
        "tokens": [texts.get(id, f"[PAD{id}]") for id in range(size)],
        "token_type": [int(types.get(id, TokenType.UNUSED)) for id in range(size)],
        "merges": [" ".join(pair) for pair in document["model"]["merges"]],
        "bos_token_id": tokenizer.bos_token_id or 0,
        "eos_token_id": tokenizer.eos_token_id,
    }
    template = tokenizer.chat_template or CHAT_TEMPLATE
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | {"tokenizer.chat_template": template}


def sentencepiece_keys(processor):
    def kind(id):
        tests = {
            TokenType.UNKNOWN: processor.is_unknown,
            TokenType.CONTROL: processor.is_control,
            TokenType.BYTE: processor.is_byte,
        }
        return int(next((kind for kind, test in tests.items() if test(id)), TokenType.NORMAL))

    ids = range(processor.vocab_size())
    keys = {
        "model": "llama",
        "tokens": [processor.id_to_piece(id) for id in ids],
        "scores": [processor.get_score(id) for id in ids],
        "token_type": [kind(id) for id in ids],
    }
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


def gemma4_keys(texts, size=VOCABULARY):
    """SentencePiece's tokens with merges, as a tokenizer.json has them."""
    pieces = train_sentencepiece(texts, size)
    keys = sentencepiece_keys(pieces)
    tokens, types = keys["tokenizer.ggml.tokens"], keys["tokenizer.ggml.token_type"]
    words = [token for token, kind in zip(tokens, types, strict=True) if kind == TokenType.NORMAL]
    halves = ((word[:cut], word[cut:]) for word in reversed(words) for cut in range(1, len(word)))  # not by score
    own = {"model": "gemma4", "merges": [" ".join(pair) for pair in halves if {*pair} <= {*words}]}
    own |= {"bos_token_id": pieces.bos_id(), "eos_token_id": pieces.eos_id(), "unknown_token_id": pieces.unk_id()}
    return keys | {f"tokenizer.ggml.{key}": value for key, value in (own | {"add_space_prefix": False}).items()}


def _own_keys(model, architecture):
    config = model.config
    if architecture == "gpt-oss":
        return {"expert_feed_forward_length": config.intermediate_size}
    if architecture == "gemma4":
        layers = [config.per_layer_config[index] for index in range(config.num_hidden_layers)]
        of_sliding_layers = ("attention.key_length_swa", "attention.value_length_swa", "rope.dimension_count_swa")
        return dict.fromkeys(of_sliding_layers, layers[0].head_dim) | {
            "rope.freq_base_swa": config.rope_parameters["sliding_attention"]["rope_theta"],
            "attention.sliding_window_pattern": [kind == "sliding_attention" for kind in config.layer_types],
            "attention.head_count_kv": [layer.num_key_value_heads for layer in layers],
            "feed_forward_length": [layer.mlp.intermediate_size for layer in model.model.layers],
        }
    if not hasattr(config, "linear_num_value_heads"):
        return {}
    keys = {"ssm.inner_size": config.linear_num_value_heads * config.linear_value_head_dim}
    keys |= {"full_attention_interval": config.layer_types.index("full_attention") + 1}
    if architecture == "qwen35moe":
        keys["feed_forward_length"] = None
    return keys | ({} if architecture == "qwen3next" else {"rope.dimension_sections": [11, 11, 10, 0]})


def _rope(model, head_width):
    """Its keys and its tensors."""
    config = model.config
    parameters = config.rope_parameters.get("full_attention", config.rope_parameters)
    kind, width = parameters["rope_type"], int(head_width * parameters.get("partial_rotary_factor", 1))
    width = head_width if kind == "proportional" else width
    keys, tensors = {"rope.freq_base": float(parameters["rope_theta"]), "rope.dimension_count": width}, {}
    if kind in ("linear", "yarn"):
        keys |= {"rope.scaling.type": kind, "rope.scaling.factor": parameters["factor"]}
    if kind in ("yarn", "longrope"):
        keys["rope.scaling.original_context_length"] = parameters["original_max_position_embeddings"]
    if kind == "llama3":
        unscaled = parameters["rope_theta"] ** -(torch.arange(0, width, 2) / width)
        tensors["rope_freqs.weight"] = unscaled / model.model.rotary_emb.inv_freq
    if kind == "proportional":
        turning = int(width * parameters["partial_rotary_factor"] / 2)
        tensors["rope_freqs.weight"] = torch.tensor([1.0] * turning + [1e30] * (width // 2 - turning))
    if kind == "longrope":
        keys["rope.scaling.attn_factor"] = model.model.rotary_emb.attention_scaling
        tensors = {f"rope_factors_{one}.weight": torch.tensor(parameters[f"{one}_factor"]) for one in ("short", "long")}
    return keys, tensors


def _stacks(architecture, name, weight):
    """Of a layer's experts."""
    matrix, kind = name.removesuffix("_bias").removesuffix("_proj"), "bias" if name.endswith("_bias") else "weight"
    if architecture == "gpt-oss" and kind == "weight":
        weight = weight.mT
    parts = {matrix: weight}
    if matrix == "gate_up" and architecture != "gemma4":
        halves = (weight[:, ::2], weight[:, 1::2]) if architecture == "gpt-oss" else weight.chunk(2, 1)
        parts = dict(zip(("gate", "up"), halves, strict=True))
    return {f"ffn_{part}_exps.{kind}": stack for part, stack in parts.items()}


def _split_qkvz(config, weight):
    values = config.linear_num_value_heads // config.linear_num_key_heads * config.linear_value_head_dim
    sizes = [config.linear_key_head_dim] * 2 + [values] * 2
    *qkv, z = (part.flatten(0, 1) for part in weight.unflatten(0, (-1, sum(sizes))).split(sizes, 1))
    return {"attn_qkv.weight": torch.cat(qkv), "attn_gate.weight": z}


def _delta_net(config, name, weight):
    def tiled(heads):
        by_key_head = heads.unflatten(0, (config.linear_num_key_heads, ratio, -1))
        return by_key_head.transpose(0, 1).flatten(0, 2)

    ratio = config.linear_num_value_heads // config.linear_num_key_heads
    weight = -weight.exp() if name == "A_log" else weight.squeeze()
    if config.model_type == "qwen3_next" or name == "norm":
        return weight
    if name == "out_proj":
        return tiled(weight.T).T
    first = 2 * config.linear_num_key_heads * config.linear_key_head_dim if name in ("in_proj_qkv", "conv1d") else 0
    return torch.cat([weight[:first], tiled(weight[first:])])


def _weights(model, architecture):
    config, weights = model.config, dict(model.named_parameters())
    weights |= {name: buffer for name, buffer in model.named_buffers() if name.endswith("layer_scalar")}
    number = {name: number for number, name in gguf.MODEL_ARCH_NAMES.items()}[architecture]
    names = gguf.get_tensor_name_map(number, config.num_hidden_layers)
    for name, weight in weights.items():
        own = {}
        if found := re.search(r"(\d+)\.(?:mlp\.)?experts\.(\w+)", name):
            own = _stacks(architecture, found[2], weight)
        elif found := re.search(r"(\d+)\.router\.(\w*scale)", name):
            own = {GEMMA4_SCALES[found[2]]: weight}
        elif found := re.search(r"(\d+)\.linear_attn\.in_proj_qkvz", name):
            own = _split_qkvz(config, weight)
        if own:
            yield from ((f"blk.{found[1]}.{part}", tensor) for part, tensor in own.items())
            continue
        if found := re.search(r"linear_attn\.(\w+)", name):
            weight = _delta_net(config, found[1], weight)
        elif name.endswith("norm.weight") and architecture in ("gemma2", "gemma3", "qwen3next", "qwen35", "qwen35moe"):
            weight = weight + 1
        name = next((name.replace(old, new) for old, new in ENDINGS.items() if name.endswith(old)), name)
        if architecture == "llama" and (projection := re.search(r"\.([qk])_proj", name)):
            heads = config.num_attention_heads if projection[1] == "q" else config.num_key_value_heads
            weight = weight.unflatten(0, (heads, 2, -1)).transpose(1, 2).flatten(0, 2)
        if "query_key_value" in name:
            weight = weight.unflatten(0, (config.num_attention_heads, 3, -1)).transpose(0, 1).flatten(0, 2)
        if architecture == "gpt2" and re.search(r"\.c_\w+\.weight", name):
            weight = weight.T
        yield names.get_name(name, try_suffixes=(".weight", ".bias")), weight


def convert(model, tokenizer=None, pre="gpt-2"):
    """The keys and the float32 tensors of the model's file."""
    config = model.config
    architecture = ARCHITECTURES[config.model_type]
    # Gemma 4's keys without `_swa` are for the layers that attend to everything.
    layer = config.per_layer_config[config.num_hidden_layers - 1] if architecture == "gemma4" else config
    own = {key: value for field, key in KEYS.items() if (value := getattr(layer, field, None)) is not None}
    head_width = getattr(layer, "head_dim", None) or config.hidden_size // config.num_attention_heads
    own |= {"attention.key_length": head_width, "attention.value_length": head_width} | _own_keys(model, architecture)
    rope_keys, tensors = _rope(model, head_width) if hasattr(config, "rope_parameters") else ({}, {})
    keys = {f"{architecture}.{key}": value for key, value in (own | rope_keys).items()}
    keys |= byte_level_keys(tokenizer or byte_level_tokenizer(), config.vocab_size, pre)
    tensors |= dict(_weights(model, architecture))
    arrays = {name: tensor.detach().float().contiguous().numpy() for name, tensor in tensors.items()}
    return {"general.architecture": architecture} | keys, arrays


def write(file, keys, tensors, kind=Type.F32, **options):
    """Matrices are stored as `kind`. A tensor may also be given as a type and its bytes. A key of None is left out."""
    writer = gguf.GGUFWriter(file, keys["general.architecture"], **options)
    for key, value in keys.items():
        if type(value) is int and 0 <= value < 1 << 32:
            writer.add_uint32(key, value)
        elif value is not None and key != "general.architecture":
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        if isinstance(tensor, tuple):
            writer.add_tensor(name, tensor[1], raw_dtype=tensor[0])
        elif tensor.ndim > 1 and not any(part in name for part in NEVER_QUANTIZED):
            writer.add_tensor(name, gguf.quantize(tensor, kind), raw_dtype=kind)
        else:
            writer.add_tensor(name, tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return file


def with_vocabulary(file, vocabulary):
    """The smallest Llama that has these `tokenizer.*` keys."""
    sizes = {"block_count": 1, "context_length": 64, "embedding_length": 32, "feed_forward_length": 32}
    sizes |= {"attention.head_count": 1, "attention.layer_norm_rms_epsilon": 1e-5}
    keys = {"general.architecture": "llama"} | {f"llama.{key}": value for key, value in sizes.items()} | vocabulary
    matrices = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")
    shapes = {"token_embd": (len(vocabulary["tokenizer.ggml.tokens"]), 32)}
    shapes |= dict.fromkeys(("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"), (32,))
    shapes |= {f"blk.0.{name}": (32, 32) for name in matrices}
    return write(file, keys, {f"{name}.weight": np.ones(shape, np.float32) for name, shape in shapes.items()})


def train_sentencepiece(texts, size=VOCABULARY):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts),
        model_writer=model,
        model_type="bpe",
        vocab_size=size,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        minloglevel=2,
    )
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


def with_tokens(keys, tokens):
    """Appends `tokens`, which gives the type of each."""
    added = {"tokens": list(tokens), "token_type": list(map(int, tokens.values())), "scores": [-1000.0] * len(tokens)}
    return {key: value + added[name] if (name := key.split(".")[-1]) in added else value for key, value in keys.items()}
