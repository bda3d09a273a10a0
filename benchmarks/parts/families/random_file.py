"""Writes a family's GGUF file from random codes, with scales that keep the activations near 1."""

import json
import math
from pathlib import Path

import gguf
import numpy
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

from benchmarks.checkpoint import GgufFolder
from benchmarks.contenders.four_bit import Q4_0
from benchmarks.parts.families.models import Family
from benchmarks.parts.families.tokenizer import FIRST_WORD, build_tokenizer, vocabulary
from benchmarks.workspace import Workspace

_VERSION = 2  # Part of a recipe: change it with the values that are written.
_EMBEDDING = "token_embd.weight"
# Of a block of random bytes: where its float16 scale lies, and its weights' root mean square if that is 1.
_SCALES = {Type.Q4_0: (0, 4.64), Type.Q6_K: (208, 1366.0)}
# These add to the residual. Were they to outweigh the embedding, all tokens would grow alike and go to the same few
# experts, and rounding would grow from layer to layer until the check at load refused the model.
_OUTPUTS, _OUTPUT_GAIN = ("attn_output", "ffn_down", "ssm_out"), 0.25


def prepare(family: Family, workspace: Workspace) -> GgufFolder:
    recipe = json.dumps([_VERSION, family.keys, family.tensors])
    folder = workspace.cached_folder(f"models/{family.name}", recipe, lambda folder: write(family, folder))
    return GgufFolder(family.name, folder)


def write(family: Family, folder: Path) -> None:
    """The file, and the same tokenizer as a tokenizer.json."""
    writer = gguf.GGUFWriter(folder / f"{Q4_0}.gguf", family.architecture)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q4_0)
    for key, value in family.keys.items():
        kind = gguf.GGUFValueType.UINT32 if isinstance(value, int) else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(f"{family.architecture}.{key}", value, kind)
    _add_tokenizer(writer, family.vocabulary, folder)
    for name, shape in family.tensors.items():
        stored = _type(family, name, shape)
        block, block_bytes = gguf.GGML_QUANT_SIZES[stored]
        writer.add_tensor_info(name, shape, numpy.dtype("float32"), math.prod(shape) // block * block_bytes, stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    random = numpy.random.default_rng(0)
    for name, shape in family.tensors.items():
        values = _floats if _type(family, name, shape) is Type.F32 else _blocks
        writer.write_tensor_data(values(family, name, shape, random))
    writer.close()


def _add_tokenizer(writer: gguf.GGUFWriter, size: int, folder: Path) -> None:
    tokens, merges = vocabulary(size)
    build_tokenizer(tokens, merges).save(str(folder / "tokenizer.json"))
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL] + [gguf.TokenType.NORMAL] * (size - 1))
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_bos_token_id(0)
    writer.add_eos_token_id(0)


def _is_head(family: Family, name: str) -> bool:
    return name == (_EMBEDDING if family.tied else "output.weight")


def _type(family: Family, name: str, shape: tuple[int, ...]) -> Type:
    """As llama.cpp's quantizer chooses for Q4_0."""
    if len(shape) == 1 or "ffn_gate_inp" in name or "ssm_conv1d" in name:
        return Type.F32
    return Type.Q6_K if _is_head(family, name) else Type.Q4_0


def _table_size(family: Family) -> float:
    """The root mean square of the embedding's weights, and of the head's. Gemma scales its embedding up."""
    return family.width**-0.5 if family.architecture.startswith("gemma") else 1


def _floats(
    family: Family, name: str, shape: tuple[int, ...], random: numpy.random.Generator
) -> NDArray[numpy.float32]:
    if name == "output_norm.weight":  # With one sign, a head that is the embedding would choose the same token again.
        size = family.width**-0.5 / _table_size(family)
        return random.choice(numpy.array([-size, size], numpy.float32), shape)
    if name.endswith("norm.weight"):
        return numpy.ones(shape, numpy.float32)
    if name.endswith("ssm_a"):  # A head forgets within a token, or within hundreds.
        return -numpy.geomspace(0.002, 2, shape[0], dtype=numpy.float32)
    return random.standard_normal(shape, numpy.float32) / numpy.float32(math.sqrt(shape[-1]))


def _blocks(family: Family, name: str, shape: tuple[int, ...], random: numpy.random.Generator) -> NDArray[numpy.uint8]:
    stored = _type(family, name, shape)
    (block, block_bytes), (place, unscaled) = gguf.GGML_QUANT_SIZES[stored], _SCALES[stored]
    blocks = random.integers(0, 256, (math.prod(shape[:-1]), shape[-1] // block, block_bytes), numpy.uint8)
    gain = _OUTPUT_GAIN if any(part in name for part in _OUTPUTS) else 1
    size = gain / math.sqrt(shape[-1]) if name.startswith("blk.") else _table_size(family)
    # The codes' mean is not 0, so the scales take either sign.
    scales = random.choice(numpy.array([-1, 1], numpy.float16) * numpy.float16(size / unscaled), blocks.shape[:2])
    if _is_head(family, name):  # An answer is then all words, which a next turn's prompt can repeat token for token.
        scales[:FIRST_WORD] /= 2
    blocks.view(numpy.float16)[:, :, place // 2] = scales
    return blocks
