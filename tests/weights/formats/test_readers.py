"""Each reader against the files and the answers of the format's own tool."""

import json
import re
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from rollserve_engine.kernels.lazy_tensor import LazyTensor
from rollserve_engine.metadata.files import read_contents
from rollserve_engine.metadata.quantization.config import Method, Quantization, QuantizationError, find_quantization
from rollserve_engine.metadata.quantization.scheme import WIDENED, Scheme
from rollserve_engine.weights.decoding import decode
from rollserve_engine.weights.dense import read_tensors
from rollserve_engine.weights.formats.bits import unpack
from tests.support.quantized_checkpoints import answers_of, copy_quantized
from tests.weights.formats.write_fixtures import FIXTURES, RECIPES, probe

LAYER = "model.layers.0."
Q, UP, DOWN = f"{LAYER}self_attn.q_proj", f"{LAYER}mlp.up_proj", f"{LAYER}mlp.down_proj"


def quantization_of(directory):
    return find_quantization(json.loads((directory / "config.json").read_text()), directory)


def sources_in(directory):
    decoded = decode(read_tensors([directory / "model.safetensors"]), quantization_of(directory))
    return {name: weight.runs[0].source for name, weight in decoded.items() if isinstance(weight, LazyTensor)}


def assert_as_the_tool(directory, name):
    sources, (_, products) = sources_in(directory), answers_of(name)
    assert sources.keys() == products.keys()
    for key, source in sources.items():
        weight = source.dequantize(0, source.shape[0])
        # The tools round each weight to 16 bits. One wrong code would be off by a hundred times as much.
        exact = source.scheme != WIDENED and not source.scheme.table
        tolerance = (0.002 if exact else 0.025) * weight.norm(dim=1)
        assert ((weight @ probe(source.shape[1]) - products[key]).abs() <= tolerance).all(), key


@pytest.mark.parametrize("name", RECIPES)
def test_each_matrix_is_what_the_tool_reads(name):
    assert_as_the_tool(FIXTURES / name, name)


@pytest.mark.parametrize("name", RECIPES)
def test_any_rows_can_be_read_alone_and_fit_their_scheme(name):
    for source in sources_in(FIXTURES / name).values():
        (outputs, inputs), scheme = source.shape, source.scheme
        whole = source.dequantize(0, outputs)
        for start, stop in ((0, 1), (3, 13), (outputs // 2 + 1, outputs), (outputs - 1, outputs)):
            assert torch.equal(source.dequantize(start, stop), whole[start:stop])
            rows = source.read(start, stop)
            assert rows.codes.shape == (stop - start, inputs)
            assert int(rows.codes.max()) < 1 << scheme.bits
            assert rows.scales.shape == (stop - start, -(-inputs // scheme.group))
            assert rows.scales.dtype == getattr(torch, scheme.scale_dtype)
            assert (rows.zero_points is None) == (scheme.zero_point is not None)


@pytest.mark.parametrize("name", RECIPES)
def test_the_headers_tell_the_memory(name):
    contents = read_contents([FIXTURES / name / "model.safetensors"], quantization_of(FIXTURES / name))
    held = sum(
        source.scheme.bytes(source.shape[0] * source.shape[1]) for source in sources_in(FIXTURES / name).values()
    )
    assert contents.quantized_bytes == held


@pytest.mark.parametrize(
    ("name", "module", "scheme"),
    [
        ("awq", UP, Scheme(4, 32, None)),
        ("gptq_mixed", Q, Scheme(4, 32, 2)),
        ("gptq_mixed", UP, Scheme(4, 32, 4)),
        ("gptq_mixed", f"{LAYER}self_attn.k_proj", Scheme(8, 32, 128)),
        ("gptq_mixed", f"{LAYER}self_attn.o_proj", Scheme(4, 64, 8)),
        ("gptq_desc_act", DOWN, Scheme(4, 64, None)),
        ("gptq_mixed", "lm_head", Scheme(4, 32, 8)),
        ("compressed_packed", f"{LAYER}mlp.gate_proj", WIDENED),
        ("compressed_int8", UP, Scheme(8, 32, 128)),
        ("compressed_fp8", UP, WIDENED),
        ("bitsandbytes_int8", DOWN, Scheme(8, 64, 128, scale_dtype="float32")),
    ],
)
def test_codes_keep_their_width_where_a_scheme_holds_them(name, module, scheme):
    assert sources_in(FIXTURES / name)[f"{module}.weight"].scheme == scheme


@pytest.mark.parametrize("name", ["gptq_desc_act", "compressed_actorder"])
def test_scattered_groups_are_gathered(name):
    assert sources_in(FIXTURES / name)[f"{DOWN}.weight"].order is not None
    assert sources_in(FIXTURES / "gptq_mixed")[f"{DOWN}.weight"].order is None


def test_a_symmetric_gptq_export_that_names_the_wrong_format_is_read_rightly(tmp_path):
    assert_as_the_tool(copy_quantized("gptq_mixed", tmp_path, checkpoint_format="gptq_v2"), "gptq_mixed")


def test_groups_of_unequal_size_are_refused(tmp_path):
    copy_quantized("gptq_desc_act", tmp_path, lambda tensors: tensors[f"{UP}.g_idx"].zero_())
    with pytest.raises(QuantizationError, match=r"up_proj\.g_idx does not give groups of 32"):
        sources_in(tmp_path)


@settings(max_examples=40)
@given(st.integers(2, 8), st.lists(st.integers(0, 2**32 - 1), min_size=1, max_size=9))
def test_unpacking_agrees_with_long_integers(bits, words):
    number, count = sum(word << 32 * at for at, word in enumerate(words)), 32 * len(words) // bits
    unpacked = unpack(torch.tensor([words]).to(torch.int32), bits)
    assert unpacked[0, :count].tolist() == [number >> bits * at & (1 << bits) - 1 for at in range(count)]


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_every_8_bit_float_is_read_as_torch_reads_it(dtype):
    codes = torch.arange(256).to(torch.uint8).view(dtype)
    values = codes.float()[codes.float().isfinite()][:, None]
    tensors = {"m.weight": values.to(dtype), "m.weight_scale": torch.tensor(3.0)}
    read = decode(tensors, Quantization(Method.FP8))["m.weight"].dequantized()
    torch.testing.assert_close(read, 3 * values, rtol=0.005, atol=0)


def large_gptq():
    tensors = {"m.qweight": torch.randint(1 << 31, (512, 4096), dtype=torch.int32), "m.scales": torch.rand(32, 4096)}
    tensors["m.qzeros"] = torch.randint(1 << 31, (32, 512), dtype=torch.int32)
    return tensors, Quantization(Method.GPTQ, (4,), (128,))


def large_int8():
    tensors = {"m.weight": torch.randint(127, (4096, 2048), dtype=torch.int8), "m.SCB": torch.rand(4096)}
    return tensors, Quantization(Method.BITSANDBYTES)


@pytest.mark.skipif(sys.platform != "linux", reason="pages are dropped only on Linux")
@pytest.mark.parametrize("make", [large_gptq, large_int8])
def test_reading_leaves_no_pages_resident_and_loses_nothing(tmp_path, make):
    tensors, quantization = make()
    save_file(tensors, tmp_path / "weights.safetensors")
    mapped = decode(read_tensors([tmp_path / "weights.safetensors"]), quantization)["m.weight"]
    expected = mapped.dequantized(torch.float16)
    mapping = Path("/proc/self/smaps").read_text().partition(str(tmp_path))[2]
    assert int(re.search(r"Rss: +(\d+) kB", mapping)[1]) < 4200
    in_memory = decode(tensors, quantization)["m.weight"]
    assert torch.equal(in_memory.dequantized(torch.float16), expected)
    assert all(torch.equal(tensors[name], saved) for name, saved in load_file(tmp_path / "weights.safetensors").items())
