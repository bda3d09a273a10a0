"""Quantized checkpoints from their files to logits and text, with none of their runtimes installed."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from rollserve_engine.generation.backend import LoadError
from rollserve_engine.runners.checkpoint import Checkpoint
from rollserve_engine.runners.probe import deviation
from tests.support.checkpoints import FUSED, GROUPED, save_tiny
from tests.support.in_process import load, logits_of
from tests.support.quantized_checkpoints import answers_of, copy_quantized
from tests.weights.formats.write_fixtures import FIXTURES, LETTERS, PROMPT, RECIPES

CLOSE = 0.1  # The kernels round the activations.


def reference_logits(directory):
    return Checkpoint(str(directory), False).open_for_runner()(torch.tensor([PROMPT])).logits[0, -2:]


@pytest.mark.parametrize("name", RECIPES)
def test_the_reference_forward_gives_the_tools_logits(name):
    assert deviation(reference_logits(FIXTURES / name), answers_of(name)[0]) < 0.05


QUICK = [("gptq_desc_act", "fused"), ("gptq_experts", "flat"), ("compressed_fp8", "fallback")]
SLOW = [(name, "fused") for name in RECIPES if name not in ("gptq_desc_act", "gptq_experts")]
SLOW += [(name, runner) for name in ("gptq_desc_act", "bitsandbytes_fp4") for runner in ("flat", "fallback")]


@pytest.mark.parametrize(("name", "runner"), [*QUICK, *(pytest.param(*case, marks=pytest.mark.slow) for case in SLOW)])
def test_each_runner_gives_the_tools_logits(tmp_path, name, runner):
    backend = load(copy_quantized(name, tmp_path), runner=runner, threads=1)
    assert deviation(logits_of(backend, PROMPT)[-2:], answers_of(name)[0]) < CLOSE


@pytest.mark.slow
def test_a_server_answers_with_the_tools_token(tmp_path, start):
    server = start("-m", f"m={copy_quantized('awq', tmp_path / 'awq')}").ready()
    expected = LETTERS[int(answers_of("awq")[0][-1].argmax())]
    assert server.generate("".join(LETTERS[id] for id in PROMPT), 1) == expected
    assert "7 matrices are stored quantized (AWQ, 4 bits)" in server.log


def test_an_older_export_has_its_own_config_file_and_a_pickle(tmp_path):
    config = json.loads((FIXTURES / "awq/config.json").read_text())
    del config["quantization_config"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "quant_config.json").write_text('{"zero_point": true, "q_group_size": 32, "w_bit": 4}')
    torch.save(load_file(FIXTURES / "awq/model.safetensors"), tmp_path / "pytorch_model.bin")
    assert deviation(reference_logits(tmp_path), answers_of("awq")[0]) < 0.02


def test_a_missing_tensor_stops_the_load(tmp_path):
    copy_quantized("awq", tmp_path, lambda tensors: tensors.pop("model.layers.0.mlp.up_proj.scales"))
    with pytest.raises(LoadError, match=r"lacks model\.layers\.0\.mlp\.up_proj\.scales; copy all"):
        load(tmp_path)


def assert_as_transformers_dequantizes(directory, tensors, options, closeness):
    """transformers reads these formats on a CPU, but writes them only on a GPU."""
    save_file(tensors, directory / "model.safetensors", {"format": "pt"})
    config = json.loads((directory / "config.json").read_text())
    (directory / "config.json").write_text(json.dumps(config | {"quantization_config": options | {"dequantize": True}}))
    theirs = transformers.AutoModelForCausalLM.from_pretrained(directory, dtype=torch.bfloat16).state_dict()
    ours = Checkpoint(str(directory), False).open_for_runner().state_dict()
    assert ours.keys() == theirs.keys()
    for name, weight in theirs.items():
        assert (ours[name] - weight).abs().max() <= closeness * weight.abs().max(), name


def test_fp8_blocks_are_read_as_transformers_reads_them(tmp_path, caplog):
    caplog.set_level("INFO")
    shape = GROUPED | {"hidden_size": 64, "intermediate_size": 96}
    tensors = load_file(save_tiny(tmp_path, "llama", shape, torch.bfloat16) / "model.safetensors")
    for name in [name for name in tensors if "_proj" in name]:
        outputs, inputs = tensors[name].shape
        tensors[name] = (100 * tensors[name]).to(torch.float8_e4m3fn)
        tensors[f"{name}_scale_inv"] = torch.rand(outputs // 16, inputs // 32)
    assert_as_transformers_dequantizes(tmp_path, tensors, {"quant_method": "fp8", "weight_block_size": [16, 32]}, 0.01)
    assert "14 have no kernel, and are widened to 8-bit groups (1 MB in memory" in caplog.text


def test_mxfp4_experts_are_read_as_transformers_reads_them(tmp_path):
    kind, shape = FUSED["gpt_oss"]
    save_tiny(tmp_path, kind, shape | {"hidden_size": 64, "intermediate_size": 96}, torch.bfloat16)
    tensors = load_file(tmp_path / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, inputs, outputs = tensors.pop(name).shape
        tensors[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.randint(118, 124, (experts, outputs, inputs // 32), dtype=torch.uint8)
    assert_as_transformers_dequantizes(tmp_path, tensors, {"quant_method": "mxfp4"}, 0)
