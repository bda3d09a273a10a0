"""What is told of a quantized checkpoint before it is loaded."""

import contextlib
import json

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rollserve_engine.metadata.files import read_contents, stored_dtype
from rollserve_engine.metadata.quantization.config import Method, QuantizationError, find_quantization
from tests.support.quantized_checkpoints import copy_quantized
from tests.weights.formats.write_fixtures import FIXTURES

UP = "model.layers.0.mlp.up_proj"
GPTQ, COMPRESSED = {"quant_method": "gptq", "bits": 4}, {"quant_method": "compressed-tensors"}


def contents_of(directory):
    quantization = find_quantization(json.loads((directory / "config.json").read_text()), directory)
    return read_contents([directory / "model.safetensors"], quantization)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"quant_method": "exl2"}, "exl2"),
        ({"quant_method": "aqlm"}, "aqlm"),
        (GPTQ | {"checkpoint_format": "marlin"}, "packed for marlin"),
        (GPTQ | {"is_marlin_format": True}, "packed for marlin"),
        (GPTQ | {"pack_dtype": "int16"}, "packed in int16"),
        (GPTQ | {"rotation": "hadamard"}, "a rotation"),
        (GPTQ | {"dynamic": {"+:.*": {"bits": 5}}}, "at 5 bits"),
        (GPTQ | {"group_size": "128"}, "malformed"),
        ({"quant_method": "awq", "version": "GEMV"}, "packed for gemv"),
        ({"quant_method": "auto-round", "data_type": "mx_fp"}, "mx_fp"),
        ({"quant_method": "auto-round", "packing_format": "auto_round:itrex"}, "itrex"),
        (COMPRESSED | {"format": "marlin-24"}, "marlin-24"),
        (COMPRESSED | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse"),
        (COMPRESSED | {"transform_config": {"config_groups": {"R1": {"type": "hadamard"}}}}, "rotations"),
    ],
)
def test_a_form_that_is_not_read_is_named(options, reason):
    with pytest.raises(QuantizationError, match=reason):
        find_quantization({"quantization_config": options})


def test_the_settings_are_found_wherever_they_are_kept(tmp_path):
    assert find_quantization({"text_config": {"quantization_config": GPTQ}}).method is Method.GPTQ
    assert find_quantization({"quantization_config": {"load_in_8bit": True}}).method is Method.BITSANDBYTES
    with pytest.raises(QuantizationError, match="mlx"):
        find_quantization({"quantization": {"group_size": 64, "bits": 4}})
    assert find_quantization({}, tmp_path) is None
    (tmp_path / "quantize_config.json").write_text('{"bits": 8, "group_size": -1, "desc_act": true}')
    assert str(find_quantization({}, tmp_path)) == "GPTQ, 8 bits"
    (tmp_path / "quantize_config.json").write_text("{")
    with pytest.raises(QuantizationError, match=r"quantize_config\.json"):
        find_quantization({}, tmp_path)


FIELDS = st.sampled_from(
    [
        *("bits", "group_size", "dynamic", "extra_config", "config_groups", "weights", "block_structure", "format"),
        *("weight_block_size", "sparsity_config", "packing_format", "data_type", "num_bits", "meta", "quantizer"),
    ]
)
VALUES = st.recursive(
    st.none() | st.integers(-2, 9) | st.text("4x:.", max_size=3),
    lambda values: st.lists(values, max_size=2) | st.dictionaries(FIELDS, values, max_size=3),
    max_leaves=6,
)


@settings(max_examples=60)
@given(
    st.sampled_from(["awq", "gptq", "auto-round", "compressed-tensors", "fp8"]),
    st.dictionaries(FIELDS, VALUES, max_size=3),
)
def test_any_config_is_understood_or_refused(method, options):
    with contextlib.suppress(QuantizationError):
        assert find_quantization({"quantization_config": {"quant_method": method} | options}).method in Method


def without(part):
    return lambda tensors: tensors.pop(f"{UP}.{part}")


def edited(part, edit):
    return lambda tensors: tensors.update({f"{UP}.{part}": edit(tensors.get(f"{UP}.{part}"))})


@pytest.mark.parametrize(
    ("name", "change", "options", "problem"),
    [
        ("awq", without("scales"), {}, r"lacks .*up_proj\.scales"),
        ("awq", without("qweight"), {}, r"lacks .*up_proj\.qweight"),
        ("awq", edited("qzeros", lambda zeros: zeros[:1]), {}, r"qzeros has the shape \[1, 12\], not \[2, 12\]"),
        ("awq", edited("qweight", torch.Tensor.float), {}, "qweight is F32, not I32"),
        ("awq", edited("lora_A", lambda _: torch.ones(2, 2)), {}, r"unknown tensor .*up_proj\.lora_A"),
        ("awq", None, {"group_size": 16}, "fits no size in the config"),
        ("awq", None, {"quant_method": "gptq"}, "qweight has the shape"),
        ("awq", None, {"quant_method": "fp8"}, r"unknown tensor .*\.qweight"),
        ("gptq_desc_act", without("g_idx"), {}, r"lacks .*g_idx"),
        ("gptq_desc_act", None, {"bits": 8}, "zero points of 8 bits"),
        ("compressed_actorder", without("weight_zero_point"), {}, r"lacks .*weight_zero_point"),
        ("compressed_packed", edited("weight_shape", lambda shape: -shape), {}, "does not fit"),
        ("compressed_packed", without("weight_packed"), {}, "lacks its codes"),
        ("compressed_fp8", without("weight_scale"), {}, r"lacks .*weight_scale"),
        ("bitsandbytes_int8", without("SCB"), {}, r"unknown tensor .*up_proj\.weight"),
        ("bitsandbytes_int8", edited("weight_format", lambda row: row + 1), {}, "tiled for a GPU"),
        ("bitsandbytes_nf4", edited("weight", lambda codes: codes[1:]), {}, "does not hold 288 by 64"),
        ("bitsandbytes_nf4", edited("weight.quant_state.bitsandbytes__nf4", lambda text: text[1:]), {}, "not describe"),
    ],
)
def test_what_would_fail_at_load_shows_in_the_headers(tmp_path, name, change, options, problem):
    with pytest.raises(QuantizationError, match=problem):
        contents_of(copy_quantized(name, tmp_path, change, **options))


def test_the_bytes_in_memory_are_codes_scales_and_zero_points():
    contents, weights = contents_of(FIXTURES / "awq"), 2 * 64 * 64 + 2 * 32 * 64 + 3 * 96 * 64
    assert (contents.quantized_weights, contents.dense_weights) == (weights, 32 * 64 + 3 * 64)
    assert contents.packed_bytes == weights // 2 + 3 * weights // 32 + 2 * contents.dense_weights
    assert stored_dtype([FIXTURES / "awq/model.safetensors"]) == "BF16"


def test_fbgemm_has_the_tensors_of_fp8_by_channel(tmp_path):
    def keep_one(tensors):
        for name in [name for name in tensors if "_proj" in name and "q_proj" not in name]:
            del tensors[name]

    (matrix,) = contents_of(copy_quantized("compressed_fp8", tmp_path, keep_one, quant_method="fbgemm_fp8")).matrices
    assert (matrix.is_widened, matrix.rows_per_scale) == (True, 1)
