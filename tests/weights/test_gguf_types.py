"""Each type of tensor, against the gguf package's own dequantizer."""

import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type

from rollserve_engine.metadata.files import DamagedFile
from rollserve_engine.metadata.gguf.model import read_model
from rollserve_engine.metadata.gguf.tensor_types import FILE_TYPES, OTHER_TENSOR_TYPES, TENSOR_TYPES
from rollserve_engine.weights.gguf.reader import read_weights
from tests.support.gguf_files import convert, tiny_model, write

QUANTIZED = {kind.name: kind for kind in TENSOR_TYPES.values() if kind.scheme}


@pytest.fixture(scope="module")
def llama():
    return convert(tiny_model("llama", 256))


def random_rows(kind, rows, inputs):
    """Any bytes are a valid block, but for those whose scales are not finite or are too large to multiply."""
    block, size = gguf.GGML_QUANT_SIZES[kind]
    count = rows * inputs // block
    blocks = np.random.default_rng(0).integers(0, 256, (2 * count, size), np.uint8)
    with np.errstate(all="ignore"):
        largest = np.abs(gguf.dequantize(blocks, kind)).max(1)
    return blocks[largest < 1e20][:count].reshape(rows, -1)


def test_the_tables_are_the_gguf_packages():
    for number, kind in TENSOR_TYPES.items():
        assert (kind.name, kind.block, kind.block_bytes) == (Type(number).name, *gguf.GGML_QUANT_SIZES[Type(number)])
    assert all(kind.name == OTHER_TENSOR_TYPES[kind] for kind in Type if kind in OTHER_TENSOR_TYPES)
    assert all(gguf.LlamaFileType(number).name.partition("_")[2] == name for number, name in FILE_TYPES.items())


@pytest.mark.parametrize("name", QUANTIZED)
def test_a_type_reads_as_the_gguf_package_reads_it(tmp_path, llama, name):
    (keys, tensors), stored = llama, random_rows(Type[name], 256, 512)
    model = read_model(write(tmp_path / "m.gguf", keys, tensors | {"blk.1.ffn_down.weight": (Type[name], stored)}))
    weight = read_weights(model)["model.layers.1.mlp.down_proj.weight"]
    expected, ours = torch.from_numpy(gguf.dequantize(stored, Type[name])), weight.dequantized(torch.float32)
    if QUANTIZED[name].is_widened:
        assert (
            (ours - expected).abs() <= expected.abs().view(256, -1, 32).amax(2).repeat_interleave(32, 1) / 200
        ).all()
        assert model.widening_cost.startswith(f"{name} weights have no kernel")
    else:
        assert torch.equal(ours, expected)
        assert model.widening_cost is None
    source = weight.runs[0].source
    rows = source.read(5, 70)
    assert torch.equal(rows.dequantize(), ours[5:70])
    assert rows.codes.max().item() < 1 << source.scheme.bits
    assert rows.scales.dtype == getattr(torch, source.scheme.scale_dtype)


@pytest.mark.parametrize(("kind", "dtype"), [(Type.F16, torch.float16), (Type.BF16, torch.bfloat16)])
def test_dense_types_keep_their_values(tmp_path, llama, kind, dtype):
    weight = read_weights(read_model(write(tmp_path / "m.gguf", *llama, kind)))["model.embed_tokens.weight"]
    assert weight.dtype == dtype
    assert torch.equal(weight.dequantized(), torch.from_numpy(llama[1]["token_embd.weight"]).to(dtype))


@pytest.mark.parametrize(("name", "matrix"), [("llama", "k_proj"), ("gpt_neox", "query_key_value")])
def test_any_rows_of_a_reordered_matrix_can_be_read(tmp_path, name, matrix):
    model = tiny_model(name, 64)
    name, original = next(pair for pair in model.named_parameters() if f"{matrix}.weight" in pair[0])
    source = read_weights(read_model(write(tmp_path / "m.gguf", *convert(model), Type.Q8_0)))[name].runs[0].source
    expected = torch.from_numpy(gguf.dequantize(gguf.quantize(original.numpy(), Type.Q8_0), Type.Q8_0))
    for start, stop in [(0, len(expected)), (0, 1), (3, 9), (7, 29), (len(expected) - 1, len(expected))]:
        assert torch.equal(source.dequantize(start, stop), expected[start:stop])


def test_a_file_that_is_cut_after_it_was_opened(tmp_path, llama):
    file = write(tmp_path / "m.gguf", *llama)
    weight = read_weights(read_model(file))["model.layers.1.mlp.down_proj.weight"]
    file.write_bytes(b"")
    with pytest.raises(DamagedFile, match="shrank"):
        weight.dequantized()
