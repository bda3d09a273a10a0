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


@pytest.mark.parametrize(
    ("name", "runner"),
    [*((name, "fused") for name in ("llama3_rope", "gpt2", "mixtral", "gemma3")), ("mixtral", "flat")],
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
