"""Write a Llama, GPT-2 or GPT-NeoX checkpoint as GGUF. Arguments: its folder, the file to write, and f16 or bf16.

The file holds the tokenizer and the chat template, if the tokenizer splits text as GPT-2's or SmolLM's does. Any
other is left out: llama.cpp's driver uses the checkpoint's own.
"""

import json
import sys
from pathlib import Path
from typing import Any

import gguf  # type: ignore[import-not-found, unused-ignore]
import torch
import transformers

ARCHITECTURES = {"llama": gguf.MODEL_ARCH.LLAMA, "gpt2": gguf.MODEL_ARCH.GPT2, "gpt_neox": gguf.MODEL_ARCH.GPTNEOX}
# GGUF's name for each list of pre-tokenizers in tokenizer.json.
PRE_TOKENIZERS: dict[tuple[str, ...], str] = {("ByteLevel",): "gpt-2", ("Digits", "ByteLevel"): "smollm"}


def add_tokenizer(writer: Any, folder: Path, vocabulary_size: int) -> None:
    tokenizer = json.loads((folder / "tokenizer.json").read_text(encoding="utf-8"))
    splitting = tokenizer["pre_tokenizer"] or {"type": ""}
    pre_tokenizer = PRE_TOKENIZERS.get(tuple(step["type"] for step in splitting.get("pretokenizers", [splitting])))
    if pre_tokenizer is None or tokenizer["normalizer"] or not tokenizer["model"].get("merges"):
        writer.add_tokenizer_model("none")
        return
    tokens = [(f"[PAD{index}]", gguf.TokenType.UNUSED) for index in range(vocabulary_size)]
    for text, index in tokenizer["model"]["vocab"].items():
        tokens[index] = text, gguf.TokenType.NORMAL
    for added in tokenizer["added_tokens"]:
        tokens[added["id"]] = added["content"], gguf.TokenType["CONTROL" if added["special"] else "USER_DEFINED"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre_tokenizer)
    writer.add_token_list([text for text, _ in tokens])
    writer.add_token_types([kind for _, kind in tokens])
    special = gguf.SpecialVocab(folder, load_merges=True)  # It also holds the merges and the chat template.
    special.add_special_token.setdefault("bos", False)
    special.add_to_gguf(writer)


def describe(writer: Any, config: Any) -> None:
    writer.add_vocab_size(config.vocab_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_head_count(config.num_attention_heads)
    if config.model_type == "gpt2":
        writer.add_feed_forward_length(config.n_inner or 4 * config.hidden_size)
        writer.add_layer_norm_eps(config.layer_norm_epsilon)
        return
    rope = config.rope_parameters
    if rope["rope_type"] != "default":
        sys.exit(f"Error: RoPE of type {rope['rope_type']} cannot be written as GGUF here")
    writer.add_rope_freq_base(rope["rope_theta"])
    writer.add_feed_forward_length(config.intermediate_size)
    if config.model_type == "llama":
        writer.add_head_count_kv(config.num_key_value_heads)
        writer.add_key_length(config.head_dim)
        writer.add_value_length(config.head_dim)
        writer.add_rope_dimension_count(config.head_dim)
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    else:
        head_dim = config.hidden_size // config.num_attention_heads
        writer.add_rope_dimension_count(int(head_dim * rope["partial_rotary_factor"]))
        writer.add_parallel_residual(config.use_parallel_residual)
        writer.add_layer_norm_eps(config.layer_norm_eps)


def rearrange(name: str, weight: torch.Tensor, config: Any) -> Any:
    """From transformers' order of rows to llama.cpp's."""
    module = name.split(".")[-2]
    if module in ("q_proj", "k_proj"):  # RoPE pairs a head's two halves there, and neighbouring rows here.
        return weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
    if module == "query_key_value":  # Grouped by head there, and as all queries, all keys and all values here.
        return weight.unflatten(0, (config.num_attention_heads, 3, -1)).transpose(0, 1).flatten(0, 2)
    if module in ("c_attn", "c_proj", "c_fc"):  # GPT-2 stores its matrices transposed.
        return weight.t()
    return weight


def write(folder: str, file: str, precision: str) -> None:
    config = transformers.AutoConfig.from_pretrained(folder)
    if config.model_type not in ARCHITECTURES:
        sys.exit(f"Error: only {', '.join(ARCHITECTURES)} can be written as GGUF here, not {config.model_type}")
    architecture = ARCHITECTURES[config.model_type]
    writer = gguf.GGUFWriter(file, gguf.MODEL_ARCH_NAMES[architecture])
    describe(writer, config)
    add_tokenizer(writer, Path(folder), config.vocab_size)
    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    for name, weight in transformers.AutoModelForCausalLM.from_pretrained(folder).named_parameters():
        # llama.cpp takes norms, biases and learned positions only in float32.
        kind = gguf.GGMLQuantizationType[precision.upper() if weight.dim() == 2 and "wpe" not in name else "F32"]
        values = gguf.quantize(rearrange(name, weight.detach(), config).float().contiguous().numpy(), kind)
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight", ".bias")) or name, values, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    write(*sys.argv[1:])
