"""A checkpoint with quantized matrices, under each runner."""

from pathlib import Path

import peft
import pytest
import torch

from rollserve_engine.generation.backend import LoadError
from rollserve_engine.kernels.lazy_tensor import LazyTensor, is_quantized
from rollserve_engine.runners.matrices import find_matrices
from rollserve_engine.runners.open_checkpoint import open_checkpoint
from rollserve_engine.runners.probe import Probe, deviation
from tests.support.checkpoints import FALLBACK, SERVED, auto_class, save_adapter, save_tiny
from tests.support.in_process import load, logits_of
from tests.support.widened import WidenedCheckpoint, dequantized_model, read_as_quantized

IDS = list(range(5, 45))
MODELS = SERVED | FALLBACK


def logits(model):
    return model(torch.tensor([IDS])).logits[0].detach()


@pytest.mark.parametrize(
    ("name", "runner"),
    [("llama", "fused"), ("gpt_neox", "fused"), ("gpt2", "flat"), ("mixtral", "flat"), ("bloom", "fallback")],
)
def test_each_runner_serves_it(tmp_path, monkeypatch, name, runner):
    read_as_quantized(monkeypatch)
    backend = load(save_tiny(tmp_path, *MODELS[name], dtype=torch.bfloat16), runner=runner, threads=1)
    assert "8-bit weights (widened)" in backend.description
    assert deviation(logits_of(backend, IDS), logits(dequantized_model(tmp_path))) < 0.08


@pytest.mark.parametrize("name", ["llama", "gpt2", "mixtral", "gpt_oss", "mamba"])
def test_the_reference_forward_is_exact_and_leaves_every_matrix_lazy(tmp_path, name):
    model = WidenedCheckpoint(str(save_tiny(tmp_path, *MODELS[name], dtype=torch.bfloat16)), False).open_for_runner()
    probe = Probe(model, torch.bfloat16, lambda progress: None)
    matrices = {id(matrix.weight) for matrix in find_matrices(model)}
    assert all(isinstance(weight, LazyTensor) == (id(weight) in matrices) for weight in model.parameters())
    assert deviation(probe.expected, dequantized_model(tmp_path)(torch.tensor(probe.prompts)).logits.detach()) < 1e-4


def test_kernels_that_take_no_codes_get_dense_weights_and_the_log_gives_the_cost(tmp_path, monkeypatch, caplog):
    """A model that is split over devices runs on the torch kernels."""
    read_as_quantized(monkeypatch)
    backend = load(save_tiny(tmp_path, *MODELS["llama"]), split_over=["cpu"])
    assert "fused runner" in backend.description
    assert "float32 weights (dequantized from widened)" in backend.description
    assert type(backend.runner._decoder.head.weight) is torch.Tensor
    assert "torch's kernels cannot multiply codes" in caplog.text
    torch.testing.assert_close(logits_of(backend, IDS), logits(dequantized_model(tmp_path)), atol=1e-3, rtol=0)


def test_an_adapter_is_merged_into_its_targets_alone(tmp_path, monkeypatch, caplog):
    read_as_quantized(monkeypatch)
    base = save_tiny(tmp_path / "base", *MODELS["qwen2"])
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"], modules_to_save=["lm_head"])
    adapter = save_adapter(tmp_path / "adapter", dequantized_model(base), config)
    backend = load(base, adapter_path=str(adapter), threads=1)
    assert "dequantized where the adapter is merged" in caplog.text
    assert "8-bit weights" in backend.description
    expected = logits(peft.PeftModel.from_pretrained(dequantized_model(base), adapter))
    assert deviation(logits_of(backend, IDS), expected) < 0.08 < deviation(logits(dequantized_model(base)), expected)


@pytest.mark.parametrize("runner", ["fused", "flat"])
def test_adapters_can_be_chosen_per_request(tmp_path, monkeypatch, runner):
    read_as_quantized(monkeypatch)
    backend = load(save_tiny(tmp_path, *MODELS["llama"]), lora=True, runner=runner, threads=1)
    assert "LoRA, 8-bit weights" in backend.description  # The trial adapter has passed its check.


def test_plain_mode_gets_a_dense_model_and_logs_the_cost(tmp_path, caplog):
    checkpoint = WidenedCheckpoint(str(save_tiny(tmp_path, *MODELS["llama"])), False)
    model = checkpoint.open_model(auto_class(checkpoint.config), dtype=torch.float32)
    assert not any(map(is_quantized, model.parameters()))
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert "dequantized for transformers' own forward" in caplog.text
    torch.testing.assert_close(logits(model), logits(dequantized_model(tmp_path)))


def test_plain_mode_leaves_a_checkpoint_to_its_formats_own_package_if_that_is_installed(tmp_path, monkeypatch):
    class Recording:
        @staticmethod
        def from_pretrained(location, **options):
            raise OSError(f"transformers got {Path(location).name}")

    (tmp_path / "awq.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    checkpoint = open_checkpoint(str(Path(__file__).parents[1] / "weights/formats/fixtures/awq"), False)
    with pytest.raises(LoadError, match="transformers got awq"):
        checkpoint.open_model(Recording)
