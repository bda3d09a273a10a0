"""A model that was written as a GGUF file is the model that it was written from."""

import logging

import gguf
import numpy as np
import peft
import pytest
import torch
from gguf import GGMLQuantizationType as Type

from rollserve_engine.generation.backend import LoadError
from rollserve_engine.runners.open_checkpoint import open_checkpoint
from tests.support.checkpoints import save_adapter
from tests.support.gguf_files import convert, tiny_configs, tiny_model, write
from tests.support.in_process import load, logits_of

IDS = list(range(5, 380, 6))


@torch.inference_mode()
def logits(model, ids=IDS):
    return model(torch.tensor([ids])).logits[0]


def reopened(file):
    return open_checkpoint(str(file), False).open_for_runner()


def assert_near(ours, expected, share):
    assert (ours - expected).norm() < share * expected.norm()


@pytest.mark.parametrize("name", tiny_configs(32))
def test_each_architecture_keeps_its_logits(tmp_path, name):
    model = tiny_model(name)
    ours = reopened(write(tmp_path / "m.gguf", *convert(model)))
    assert type(ours) is type(model)
    for ids in (IDS, IDS * 5) if "longrope" in name else (IDS,):  # It changes its factors in between.
        torch.testing.assert_close(logits(ours, ids), logits(model, ids), atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["phi", "llama_biases"])
def test_queries_keys_and_values_in_one_tensor(tmp_path, name):
    model = tiny_model(name)
    keys, tensors = convert(model)
    for joined in (f"blk.{layer}.attn_qkv.{kind}" for layer in range(2) for kind in ("weight", "bias")):
        tensors[joined] = np.concatenate([tensors.pop(joined.replace("qkv", part)) for part in "qkv"])
    torch.testing.assert_close(logits(reopened(write(tmp_path / "m.gguf", keys, tensors))), logits(model))


def fuse_gate_and_up(keys, tensors):
    for gate in [name for name in tensors if "ffn_gate_exps" in name]:
        halves = [tensors.pop(name) for name in (gate, gate.replace("gate", "up"))]
        tensors[gate.replace("gate", "gate_up")] = np.concatenate(halves, 1)


def split_gate_and_up(keys, tensors):
    for both in [name for name in tensors if "ffn_gate_up_exps" in name]:
        for part, half in zip(("gate", "up"), np.split(tensors.pop(both), 2, 1), strict=True):
            tensors[both.replace("gate_up", part)] = half.copy()


def add_a_draft_layer(keys, tensors):
    keys |= {"qwen35.block_count": 5, "qwen35.nextn_predict_layers": 1}
    keys["qwen35.attention.recurrent_layers"] = [True, True, True, False, False]
    tensors |= dict.fromkeys(("blk.4.attn_q.weight", "blk.4.nextn.eh_proj.weight"), tensors["blk.3.attn_q.weight"])


def add_keys_that_no_layer_reads(keys, tensors):
    tensors |= {f"blk.3.{one}.weight": tensors[f"blk.1.{one}.weight"] for one in ("attn_k", "attn_v", "attn_k_norm")}


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("qwen3_5_moe", fuse_gate_and_up),
        ("gemma4_experts", split_gate_and_up),
        ("qwen3_5", add_a_draft_layer),
        ("gemma4_shared_keys", add_keys_that_no_layer_reads),
    ],
)
def test_the_converters_other_forms(tmp_path, name, change):
    model = tiny_model(name)
    change(*(contents := convert(model)))
    torch.testing.assert_close(
        logits(reopened(write(tmp_path / "m.gguf", *contents))), logits(model), atol=1e-4, rtol=0
    )


def test_an_early_file_of_qwen3_next(tmp_path):
    model = tiny_model("qwen3_next")
    keys, tensors = convert(model)
    for index, layer in enumerate(model.model.layers[:3]):
        del tensors[f"blk.{index}.attn_qkv.weight"], tensors[f"blk.{index}.attn_gate.weight"]
        tensors[f"blk.{index}.ssm_in.weight"] = layer.linear_attn.in_proj_qkvz.weight.numpy()
    torch.testing.assert_close(
        logits(reopened(write(tmp_path / "m.gguf", keys, tensors))), logits(model), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize(
    ("name", "weight", "kind"),
    [
        ("gpt_oss", "mlp.experts.gate_up_proj", Type.MXFP4),
        ("gemma4_experts", "experts.gate_up_proj", Type.Q4_0),
        ("qwen3_next", "linear_attn.in_proj_qkvz.weight", Type.Q4_0),
        ("qwen3_5", "linear_attn.out_proj.weight", Type.Q4_0),
    ],
)
def test_a_rearranged_matrix_keeps_its_codes(tmp_path, name, weight, kind):
    """It has the very values that the gguf package reads from those codes."""

    def read(file, tensors, kind):
        return open_checkpoint(str(write(file, keys, tensors, kind)), False).weights()[f"model.layers.0.{weight}"]

    keys, tensors = convert(tiny_model(name, 64))
    ours = read(tmp_path / "codes.gguf", tensors, kind)
    for name in (name for name, tensor in tensors.items() if tensor.ndim > 1 and tensor.shape[-1] % 32 == 0):
        tensors[name] = gguf.dequantize(gguf.quantize(tensors[name], kind), kind)
    assert {run.source.scheme.bits for run in ours.runs} == {4}
    expected = read(tmp_path / "floats.gguf", tensors, Type.F32).dequantized()
    assert torch.equal(ours.dequantized(torch.float32), expected)
    rows = ours.mT[1, 3:8] if ours.transposed else ours[..., 3:8, :]  # It begins and ends inside a pair.
    assert torch.equal(
        rows.dequantized(torch.float32), expected.mT[1, 3:8] if ours.transposed else expected[..., 3:8, :]
    )


@pytest.mark.parametrize(
    ("name", "runner"),
    [*((name, "fused") for name in ("llama3_rope", "gpt2", "mixtral", "gemma3", "gpt_oss")), ("mixtral", "flat")],
)
def test_a_quantized_split_file_on_the_runners(tmp_path, name, runner):
    write(tmp_path / "m.gguf", *convert(tiny_model(name, 64)), Type.Q4_0, split_max_tensors=10)
    first = min(tmp_path.iterdir())
    backend = load(first, runner=runner)
    assert backend.runner.name == runner
    assert "(GGUF Q4_0)" in backend.description
    assert backend.capacity.max_length == 256
    assert_near(logits_of(backend, IDS), logits(reopened(first)), 0.1)


def test_the_log_gives_the_cost_of_widening(tmp_path, caplog):
    file = write(tmp_path / "m.gguf", *convert(tiny_model("llama", 256)), Type.TQ2_0)
    with caplog.at_level(logging.INFO):
        open_checkpoint(str(file), False)
    assert "TQ2_0 weights have no kernel and are widened to 8 bits: they take 1 MB in memory, and 0 MB" in caplog.text


def test_a_peft_adapter_is_merged_into_it(tmp_path):
    model = tiny_model("llama")
    file, before = write(tmp_path / "m.gguf", *convert(model)), logits(model)
    adapter = save_adapter(tmp_path / "adapter", model, peft.LoraConfig(r=4, target_modules=["q_proj", "k_proj"]))
    assert (logits(model) - before).abs().max() > 0.1
    assert_near(logits_of(load(file, adapter_path=str(adapter)), IDS), logits(model), 0.01)


def test_errors_at_load_name_the_file_and_the_fix(tmp_path):
    with pytest.raises(LoadError, match=r"cannot read .*absent\.gguf: No such file"):
        load(tmp_path / "absent.gguf")
    keys, tensors = convert(tiny_model("llama"))
    keys[gguf.Keys.Tokenizer.LIST][7] = keys[gguf.Keys.Tokenizer.LIST][8]
    with pytest.raises(LoadError, match=r"m\.gguf is damaged: its vocabulary has the token .* twice; download"):
        load(write(tmp_path / "m.gguf", keys, tensors))
