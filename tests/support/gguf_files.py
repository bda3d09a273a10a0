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
}
# Each name in a config, and the key that it becomes.
KEYS = {
    "num_hidden_layers": "block_count",
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "n_inner": "feed_forward_length",
    "moe_intermediate_size": "expert_feed_forward_length",
    "num_local_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    **dict.fromkeys(("layer_norm_eps", "layer_norm_epsilon", "norm_epsilon"), "attention.layer_norm_epsilon"),
    "sliding_window": "attention.sliding_window",
    **{name: name for name in ("use_parallel_residual", "attn_logit_softcapping", "final_logit_softcapping")},
}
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
    for weight in model.parameters():
        noise = torch.randn(weight.shape, generator=generator)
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


def _rope(model, head_width):
    """Its keys and its tensors."""
    config = model.config
    parameters = config.rope_parameters.get("full_attention", config.rope_parameters)
    kind, width = parameters["rope_type"], int(head_width * parameters.get("partial_rotary_factor", 1))
    keys, tensors = {"rope.freq_base": float(parameters["rope_theta"]), "rope.dimension_count": width}, {}
    if kind in ("linear", "yarn"):
        keys |= {"rope.scaling.type": kind, "rope.scaling.factor": parameters["factor"]}
    if kind in ("yarn", "longrope"):
        keys["rope.scaling.original_context_length"] = parameters["original_max_position_embeddings"]
    if kind == "llama3":
        unscaled = parameters["rope_theta"] ** -(torch.arange(0, width, 2) / width)
        tensors["rope_freqs.weight"] = unscaled / model.model.rotary_emb.inv_freq
    if kind == "longrope":
        keys["rope.scaling.attn_factor"] = model.model.rotary_emb.attention_scaling
        tensors = {f"rope_factors_{one}.weight": torch.tensor(parameters[f"{one}_factor"]) for one in ("short", "long")}
    return keys, tensors


def _weights(model, architecture):
    config, weights = model.config, dict(model.named_parameters())
    number = {name: number for number, name in gguf.MODEL_ARCH_NAMES.items()}[architecture]
    names = gguf.get_tensor_name_map(number, config.num_hidden_layers)
    for name, weight in weights.items():
        if layer := re.search(r"(\d+)\.mlp\.experts\.(gate_up|down)_proj", name):
            parts = (
                zip(("gate", "up"), weight.chunk(2, 1), strict=True) if layer[2] == "gate_up" else [("down", weight)]
            )
            yield from ((f"blk.{layer[1]}.ffn_{part}_exps.weight", stack) for part, stack in parts)
            continue
        if architecture == "llama" and (projection := re.search(r"\.([qk])_proj", name)):
            heads = config.num_attention_heads if projection[1] == "q" else config.num_key_value_heads
            weight = weight.unflatten(0, (heads, 2, -1)).transpose(1, 2).flatten(0, 2)
        if "query_key_value" in name:
            weight = weight.unflatten(0, (config.num_attention_heads, 3, -1)).transpose(0, 1).flatten(0, 2)
        if architecture == "gpt2" and re.search(r"\.c_\w+\.weight", name):
            weight = weight.T
        if architecture.startswith("gemma") and name.endswith("norm.weight"):
            weight = weight + 1
        yield names.get_name(name, try_suffixes=(".weight", ".bias")), weight


def convert(model, tokenizer=None, pre="gpt-2"):
    """The keys and the float32 tensors of the model's file."""
    config = model.config
    architecture = ARCHITECTURES[config.model_type]
    own = {key: value for field, key in KEYS.items() if (value := getattr(config, field, None)) is not None}
    head_width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    own |= {"attention.key_length": head_width, "attention.value_length": head_width}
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
        elif tensor.ndim > 1 and "position_embd" not in name and "ffn_gate_inp" not in name:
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
