"""Whole models on the Triton kernels, and the steps down from them."""

import random
import warnings

import pytest
import torch

from rollserve_engine.generation.engine import Engine
from rollserve_engine.kernels.reference import TorchKernels
from rollserve_engine.protocol.generate import Generate
from rollserve_engine.protocol.sampling_params import SamplingParams
from tests.gpu.loading import load, load_and_compare
from tests.gpu.test_sampler import ADJUSTED, SAMPLED
from tests.support.checkpoints import SERVED, save_tiny
from tests.support.gpu import needs_gpu
from tests.support.in_process import run_steps


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "runner"), [("qwen3", "fused"), ("gpt_neox", "fused"), ("gpt_oss", "fused"), ("gptj", "flat")]
)
def test_models_on_the_triton_kernels(tmp_path, triton, name, runner):
    assert f"{runner} runner, Triton kernels" in load_and_compare(tmp_path, name)


def test_without_a_compiler_the_torch_kernels_serve(tmp_path, triton, monkeypatch, caplog):
    def fail(self):
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr(triton, "check_launch", fail)
    assert "Triton" not in load_and_compare(tmp_path, "llama")
    assert "Triton does not run here" in caplog.text
    assert "Failed to find C compiler" in caplog.text


def test_wrong_kernels_step_down_and_keep_the_runner(tmp_path, triton, monkeypatch, caplog):
    monkeypatch.setattr(triton, "rotate", lambda *arguments: lambda: None)
    for quicker in ("cache", "rms_norm"):
        monkeypatch.setattr(triton, quicker, getattr(TorchKernels, quicker))
    description = load_and_compare(tmp_path, "llama")
    assert "fused runner" in description
    assert "Triton" not in description
    assert "several times slower: its logits differ from transformers'" in caplog.text


@needs_gpu
@pytest.mark.parametrize(("name", "options"), [("qwen3", {}), ("gpt2", {}), ("qwen3", {"cuda_graphs": True})])
def test_a_step_compiles_nothing_and_waits_once(tmp_path, triton, name, options, monkeypatch):
    sizes = {"max_batch_size": 20, "cache_tokens": 8000, "prefill_tokens": None}
    backend = load(save_tiny(tmp_path, *SERVED[name]), **sizes, **options)
    assert "Triton kernels" in backend.description
    compiled = []
    monkeypatch.setattr("triton.knobs.runtime.jit_cache_hook", lambda **details: compiled.append(details["repr"]))
    engine, chance = Engine(backend, 20), random.Random(0)
    for index in range(30):
        options = [{}, SAMPLED | ADJUSTED, {"alternatives": 3}][index % 3]
        prompt = chance.choices(range(1, 400), k=chance.choice([1, 2, 16, 65, 200]))
        engine.add(Generate(index, prompt, SamplingParams(chance.randrange(1, 40), **options)))
    torch.cuda.set_sync_debug_mode("warn")
    try:
        while engine.jobs:
            with warnings.catch_warnings(record=True) as waits:
                warnings.simplefilter("always")
                run_steps(engine, 1)
            assert len(waits) <= 1, [(wait.filename, wait.lineno) for wait in waits]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not compiled
