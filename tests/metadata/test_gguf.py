"""What is read from a GGUF file's header, and how every kind of bad file is refused."""

import contextlib
import os
import struct
import subprocess
import sys

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from hypothesis import given, settings
from hypothesis import strategies as st

from rollserve_engine.metadata.files import DamagedFile
from rollserve_engine.metadata.gguf.header import read_header
from rollserve_engine.metadata.gguf.model import read_model
from rollserve_engine.metadata.gguf.names import is_gguf, part_names, stem
from tests.support.gguf_files import CHAT_TEMPLATE, convert, tiny_model, write

EXAMPLES = int(os.environ.get("GGUF_FUZZ_EXAMPLES", 150))


@pytest.fixture(scope="module")
def model():
    return tiny_model("llama3_rope")


@pytest.fixture(scope="module")
def llama(model):
    return convert(model)


@pytest.fixture
def file(tmp_path):
    return tmp_path / "m.gguf"


def text(value):
    return struct.pack("<Q", len(value)) + value


def start(tensors=0, keys=0, version=3):
    return struct.pack("<4sIQQ", b"GGUF", version, tensors, keys)


def one_key(layout, *values):
    return start(keys=1) + text(b"k") + struct.pack(f"<{layout}", *values) + bytes(64)


def one_tensor(layout, *values):
    return start(tensors=1) + text(b"t") + struct.pack(f"<{layout}", *values) + bytes(512)


def test_names():
    parts = [f"Q4/m-0000{number}-of-00002.gguf" for number in (1, 2)]
    assert part_names(parts[1]) == parts
    assert part_names("m.gguf") == ["m.gguf"]
    assert [stem(parts[0]), stem("m.Q4_0.GGUF")] == ["Q4/m", "m.Q4_0"]
    assert not is_gguf("m.gguf.part")


def test_what_a_header_tells(file, model, llama):
    found = read_model(write(file, llama[0] | {"general.file_type": 2}, llama[1], Type.Q4_0))
    assert (found.file_type, found.files) == ("Q4_0", [file])
    assert found.vocabulary.chat_templates == {"default": CHAT_TEMPLATE}
    assert found.parameters == model.num_parameters()
    held = sum(tensor.type.memory_bytes(tensor.weights) for tensor in found.tensors)
    assert held == sum(one.n_bytes for one in gguf.GGUFReader(file).tensors if "rope" not in one.name)
    for field in ("model_type", "hidden_size", "num_key_value_heads", "head_dim", "vocab_size", "tie_word_embeddings"):
        assert found.config[field] == getattr(model.config, field)


@pytest.mark.parametrize("pattern", [3, [True, True, False] * 2])
def test_which_layers_slide(file, pattern):
    keys, tensors = convert(tiny_model("gemma3"))
    config = read_model(write(file, keys | {"gemma3.attention.sliding_window_pattern": pattern}, tensors)).config
    assert config["layer_types"] == ["sliding_attention", "sliding_attention", "full_attention"] * 2


def test_it_needs_only_the_standard_library(file, llama):
    code = (
        "import sys, pathlib; from rollserve_engine.metadata.gguf.model import read_model;"
        "read_model(pathlib.Path(sys.argv[1])); assert not {'numpy', 'gguf', 'torch'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", code, write(file, *llama)], check=True)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "it is empty"),
        (b"GG", "it has 2 bytes, and its header is longer"),
        (b"\n<!DOCTYPE html><html>", "is a web page"),
        (b"version https://git-lfs.github.com/spec/v1\n", "is a Git LFS pointer"),
        (b"PK\x03\x04 a pickle", "is not a GGUF file: it begins with b'PK"),
        (b"lmgg" + bytes(40), "is in the GGML format"),
        (b"tjgg" + bytes(40), "is in the GGJT format"),
        (b"GGUF" + struct.pack(">IQQ", 3, 0, 0), "is a big-endian GGUF file"),
        (start(version=1), "is in version 1 of GGUF"),
        (start(version=4), "is in version 4 of GGUF"),
        (start(), "lacks the key general.architecture"),
        (start(tensors=1 << 60), "claims 1,152,921,504,606,846,976 tensors"),
        (start(keys=1) + struct.pack("<Q", 1 << 63), "its header is longer"),
        (start(keys=2) + (text(b"k") + bytes(5)) * 2, "has the key 'k' twice"),
        (one_key("I", 13), "its key 'k' has the unknown type 13"),
        (one_key("IIQ", 9, 8, 1 << 40), "its key 'k' claims 1,099,511,627,776 items"),
        (one_key("IIQ", 9, 4, 1000), "its header is longer"),
        (one_key("IIQQQ", 9, 8, 2, 0, (1 << 64) - 1), "its header is longer"),
        (one_key("I" + "IQ" * 2000, 9, *(9, 1) * 2000), "its key 'k' is a list of lists"),
        (start(keys=1) + text(b"general.alignment") + struct.pack("<II", 4, 0), "is no power of two"),
        (one_tensor("I", 1 << 31), "has 2,147,483,648 dimensions"),
        (one_tensor("IQIQ", 1, 32, 77, 0), "the tensor type number 77, which is not supported"),
        (one_tensor("IQIQ", 1, 32, 31, 0), "the tensor type Q4_0_4_4, which is not supported"),
        (one_tensor("IQIQ", 1, 33, 2, 0), r"its Q4_0 tensor 't' cannot have the shape \(33,\)"),
        (one_tensor("IQIQ", 1, 32, 0, 32), "does not begin where the one before it ends"),
        (one_tensor("IQQIQ", 2, 1 << 63, 1 << 63, 0, 0), "and its header says"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_foreign_or_hostile_file(file, content, cause):
    file.write_bytes(content)
    with pytest.raises(DamagedFile, match=rf"m\.gguf .*{cause}"):
        read_model(file)


def test_a_huge_text_in_a_huge_file_is_not_read(file):
    file.write_bytes(one_key("IQ", 8, 1 << 32))
    os.truncate(file, 1 << 33)
    with pytest.raises(DamagedFile, match="its header takes more than"):
        read_model(file)


VECTOR = np.ones(32, np.float32)


@pytest.mark.parametrize(
    ("keys", "tensors", "cause"),
    [
        ({"general.architecture": "clip"}, {}, r"is a multimodal projector \(mmproj\), not a model"),
        ({"general.type": "adapter"}, {}, "is a LoRA adapter, not a model"),
        ({"general.type": "imatrix"}, {}, "is an importance matrix"),
        ({"general.architecture": "mamba"}, {}, "has the architecture 'mamba', and from a GGUF file only .*llama"),
        ({"llama.pooling_type": 1}, {}, "is an embedding model"),
        ({"llama.block_count": None}, {}, "lacks the key llama.block_count"),
        ({"llama.block_count": 4_000_000_000}, {}, "claims 4,000,000,000 layers"),
        ({"llama.block_count": 1}, {}, "has the tensor 'blk.1.attn_k.weight', which is not supported"),
        ({"llama.attention.head_count": [4, 2]}, {}, "is a list, and must be one whole number"),
        ({"llama.attention.head_count_kv": 4}, {}, r"blk.0.attn_k.weight has the shape \(16, 32\), and its keys say"),
        ({"llama.rope.freq_base": float("nan")}, {}, "is nan, and must be a number"),
        ({"llama.logit_scale": 0.5}, {}, "has the key 'llama.logit_scale' set to 0.5, which is not supported"),
        ({"llama.attention.causal": False}, {}, "has the key 'llama.attention.causal' set to False"),
        ({"llama.rope.scaling.attn_factor": 2.0}, {}, "has the key 'llama.rope.scaling.attn_factor'"),
        ({"llama.rope.scaling.type": "yarn"}, {}, "has the tensor 'rope_freqs.weight'"),
        ({"llama.rope.scaling.type": "other"}, {}, "has the RoPE scaling 'other'"),
        ({"llama.rope.dimension_count": 4}, {}, "has RoPE over 4 of a head's 8 values"),
        ({"tokenizer.ggml.pre": "new"}, {}, "has the pre-tokenizer 'new'"),
        ({"tokenizer.ggml.model": "rwkv"}, {}, "has the tokenizer 'rwkv'"),
        ({"tokenizer.ggml.model": None}, {}, "has no tokenizer"),
        ({"tokenizer.ggml.token_type": [1]}, {}, "has 400 tokens, and 1 items in tokenizer.ggml.token_type"),
        ({"tokenizer.ggml.add_bos_token": True, "tokenizer.ggml.bos_token_id": 400}, {}, "bos_token_id names none"),
        ({}, {"blk.1.ffn_norm.weight": None}, "lacks the tensor blk.1.ffn_norm.weight"),
        ({}, {"blk.0.attn_q.bias": VECTOR}, "has the tensor 'blk.0.attn_q.bias'"),
        ({}, {"rope_freqs.weight": VECTOR[:4] * 0}, "holds more than positive numbers"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_model_that_cannot_be_served_as_it_is(file, llama, keys, tensors, cause):
    write(file, llama[0] | keys, {name: tensor for name, tensor in (llama[1] | tensors).items() if tensor is not None})
    with pytest.raises(DamagedFile, match=rf"m\.gguf .*{cause}"):
        read_model(file)


@pytest.mark.parametrize(
    ("name", "keys", "tensors", "cause"),
    [
        ("gemma4_experts", {"attention.sliding_window_pattern": [False, True]}, {}, "whose last layer has a sliding"),
        ("gemma4_experts", {"attention.head_count_kv": [2]}, {}, "has 2 layers, and 1 items in gemma4.attention.head"),
        ("gemma4_experts", {"attention.shared_kv_layers": 1}, {}, "share keys and values that no layer before them"),
        ("gemma4_experts", {}, {"rope_freqs.weight": VECTOR[:8] * 2}, "other rope_freqs.weight than those of"),
        ("gemma4_shared_keys", {"attention.head_count_kv": [2, 1, 2, 1]}, {}, "a number of key-value heads for each"),
        ("gemma4_shared_keys", {"feed_forward_length": [64, 128, 64, 128]}, {}, "a width of the MLP for each layer"),
        ("gpt_oss", {"rope.freq_base_swa": 5.0}, {}, "has the key 'gpt-oss.rope.freq_base_swa'"),
        (
            "gpt_oss",
            {},
            {"blk.0.ffn_up_exps.weight": (Type.Q8_0, np.zeros((4, 64, 34), np.uint8))},
            "gate and up matrices of one layer in F32 and Q8_0",
        ),
        ("qwen3_5", {"rope.dimension_sections": [1, 1, 1, 1]}, {}, "has other sections of RoPE"),
        ("qwen3_5", {"ssm.group_count": 3}, {}, "claims 8 value heads over 3 key heads"),
        ("qwen3_5", {"ssm.inner_size": 128}, {}, "has the key 'qwen35.ssm.inner_size' set to 128"),
        ("qwen3_5", {"nextn_predict_layers": 4}, {}, "4 of its 4 layers are for multi-token prediction"),
        ("qwen3_next", {"expert_count": None}, {}, "each token is to use 3 of its 0 experts"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_a_newer_family_cannot_honour(file, name, keys, tensors, cause):
    own, stored = convert(tiny_model(name))
    write(file, own | {f"{own['general.architecture']}.{key}": value for key, value in keys.items()}, stored | tensors)
    with pytest.raises(DamagedFile, match=rf"m\.gguf .*{cause}"):
        read_model(file)


def test_a_split_model(tmp_path, file, model, llama):
    write(file, *llama, split_max_tensors=10)
    first, second, third = parts = sorted(tmp_path.iterdir())
    assert (read_model(second).files, read_model(first).parameters) == (parts, model.num_parameters())
    third.write_bytes(second.read_bytes())
    with pytest.raises(DamagedFile, match=r"00003-of-00003\.gguf is not part 3 of 3"):
        read_model(first)
    second.unlink()
    with pytest.raises(DamagedFile, match=r"is one of 3 parts, and m-00002-of-00003\.gguf is missing"):
        read_model(first)
    with pytest.raises(DamagedFile, match="is one of 3 parts, but its name does not say which"):
        read_model(first.rename(file))


@pytest.fixture(scope="module")
def sample(tmp_path_factory, llama):
    """A file with few tokens, so that most of its header is keys and tensors; its bytes; and its header's length."""
    short = {key: value[:8] for key, value in llama[0].items() if isinstance(value, list)}
    file = write(tmp_path_factory.mktemp("fuzz") / "m.gguf", llama[0] | short, llama[1], Type.Q4_0)
    return file, file.read_bytes(), read_header(file).tensors[0].offset


@given(st.data())
def test_a_file_that_is_cut_anywhere(sample, data):
    file, content, header = sample
    file.write_bytes(content[: data.draw(st.integers(0, header) | st.integers(0, len(content) - 32))])
    with pytest.raises(DamagedFile, match="is damaged or incomplete"):
        read_model(file)


EDGES = [0, 1, 2, 8, 9, 12, 255, 1 << 16, 1 << 31, (1 << 32) - 1, 1 << 63, (1 << 64) - 1]
PATCHES = st.binary(min_size=1, max_size=4) | st.sampled_from([edge.to_bytes(8, "little") for edge in EDGES])


@settings(max_examples=EXAMPLES)
@given(st.data())
def test_any_bytes_in_a_header_give_a_model_or_an_error_of_ours(sample, data):
    file, content, header = sample
    changed = bytearray(content)
    for at, patch in data.draw(st.lists(st.tuples(st.integers(0, header), PATCHES), min_size=1, max_size=3)):
        changed[at : at + len(patch)] = patch
    file.write_bytes(changed)
    with contextlib.suppress(DamagedFile):
        found = read_model(file)
        assert all(tensor.offset + tensor.bytes <= len(content) for tensor in found.tensors)
        assert len(found.vocabulary.tokens.read()) <= found.config["vocab_size"]


VALUES = st.none() | st.booleans() | st.integers(-1, 70) | st.floats(width=32) | st.just([1]) | st.text(max_size=3)


@pytest.mark.parametrize(
    "name", ["phi3_longrope", "gemma3", "qwen3_moe", "gpt_neox", "gemma4_experts", "gpt_oss", "qwen3_5_moe"]
)
def test_any_value_of_a_key_gives_a_model_or_an_error_of_ours(file, name):
    keys, tensors = convert(tiny_model(name))
    keys |= {key: value[:8] for key, value in keys.items() if isinstance(value, list)}
    names = sorted({*keys, "split.count", "general.type", "general.file_type"} - {"general.architecture"})

    @settings(max_examples=EXAMPLES // 4)
    @given(st.dictionaries(st.sampled_from(names), VALUES, min_size=1, max_size=2))
    def check(changes):
        write(file, keys | changes, tensors)
        with contextlib.suppress(DamagedFile):
            assert read_model(file).parameters

    check()
