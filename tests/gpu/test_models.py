"""Whole models on the Triton kernels, and the steps down from them."""

import random
import re
import warnings

import pytest
import torch

from rollserve_engine.generation.backend import LoadError
from rollserve_engine.generation.engine import Engine
from rollserve_engine.kernels.reference import TorchKernels
from rollserve_engine.protocol.generate import Generate
from rollserve_engine.protocol.sampling_params import SamplingParams
from rollserve_engine.runners import gpu
from tests.gpu.loading import load, load_and_compare
from tests.gpu.test_sampler import ADJUSTED, SAMPLED
from tests.support.checkpoints import SERVED, save_tiny
from tests.support.gpu import HAS_GPU, needs_gpu
from tests.support.in_process import run_steps


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "runner"),
    [("qwen3", "fused"), ("gpt_neox", "fused"), ("gpt_oss", "fused"), ("qwen3_5_text", "fused"), ("gptj", "flat")],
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


def test_a_card_before_ampere_gets_float16_and_torchs_kernels(tmp_path, monkeypatch, caplog):
    if not HAS_GPU:
        monkeypatch.setattr(gpu, "is_gpu", lambda device: True)
    monkeypatch.setattr(gpu, "capability", lambda device: (7, 5))
    path = save_tiny(tmp_path, *SERVED["llama"], dtype=torch.bfloat16)
    assert re.search(r"torch kernels on \S+, float16 weights", load(path, int4=True, cuda_graphs=True).description)
    for warning in ("and this GPU has 7.5", "runs in float16", "quantize is not applied", "graphs are not recorded"):
        assert warning in caplog.text
    with pytest.raises(LoadError, match=r"option.dtype=bf16 cannot be served: .* 7.5"):
        load(path, dtype="bf16")


@needs_gpu
@pytest.mark.parametrize(
    ("name", "options"), [("qwen3", {"cuda_graphs": True}), ("gpt2", {}), ("qwen3_next", {}), ("llama", {"int4": True})]
)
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
