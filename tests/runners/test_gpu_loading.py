"""Whole models on the Triton kernels, and the steps down from them. Without a GPU they run in the interpreter."""

import os
import random
import signal
import warnings

import pytest
import torch

from rollserve_engine.generation.engine import Engine
from rollserve_engine.generation.sequence import Chunk
from rollserve_engine.kernels.reference import TorchKernels
from rollserve_engine.protocol.generate import Generate, GeneratedToken
from rollserve_engine.protocol.sampling_params import SamplingParams, TokenBias
from rollserve_engine.runners import gpu
from tests.support.checkpoints import SERVED, assert_greedy, save_tiny, transformers_model
from tests.support.gpu import DEVICE, needs_gpu, triton_kernels
from tests.support.in_process import load, logits_of, run_staggered, run_steps, tokens_of
from tests.support.server import write_properties

SAMPLED = {"temperature": 0.9, "top_k": 50, "top_p": 0.9, "min_p": 0.01, "typical_p": 0.9, "seed": 3}
ADJUSTED = {"repetition_penalty": 1.3, "frequency_penalty": 0.5, "logit_bias": [TokenBias(7, 2.0)], "min_tokens": 9}

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, on lanes that are masked


@pytest.fixture
def triton(monkeypatch):
    """The class of the kernels, which a load now takes on any device."""
    monkeypatch.setattr(gpu, "wants_triton", lambda device, request: True)
    return type(triton_kernels(torch.float32))


def load_and_compare(path, name):
    model, ids = transformers_model(save_tiny(path, *SERVED[name])), list(range(5, 14))
    backend = load(path, device=str(DEVICE), prefill_tokens=8)
    torch.testing.assert_close(logits_of(backend, ids), model(torch.tensor([ids])).logits[0], atol=1e-3, rtol=0)
    return backend.description


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "runner"), [("qwen3", "fused"), ("gpt_neox", "fused"), ("gpt_oss", "fused"), ("gptj", "flat")]
)
def test_models_on_the_triton_kernels(tmp_path, triton, name, runner):
    assert f"{runner} runner, Triton kernels" in load_and_compare(tmp_path, name)


@pytest.mark.slow
def test_steps_padded_to_recorded_sizes_give_the_tokens_of_transformers(tmp_path, triton, monkeypatch):
    model = transformers_model(save_tiny(tmp_path, *SERVED["qwen2"]))
    backend = load(tmp_path, device=str(DEVICE), prefill_tokens=7)
    runner, caches, replayed = backend.runner, backend.runner._cache.paged.values(), []
    assert len(caches) == 2

    def record(run):
        """Like a graph, it keeps the sizes and the addresses that it was recorded with."""
        frozen, rows = [(cache._extent, cache._plan) for cache in caches], runner._program.rows.value

        def replay():
            runner._program.rows.value = rows
            for cache, (extent, plan) in zip(caches, frozen, strict=True):
                cache._extent, cache._plan = extent, plan
            replayed.append(cache._extent)
            run()

        return replay

    monkeypatch.setattr("rollserve_engine.kernels.cuda.cache.Recorder", lambda device: record)
    with torch.inference_mode():
        runner.attach(runner._cache)
        runner.capture_cuda_graphs(4)
    prompts = [[5, 6, 7], [8], [9, 10]]
    events = run_staggered(Engine(backend, 4), prompts, 6)
    assert {(4, 4, 0), (16, 4, 4)} <= set(replayed)
    for index, prompt in enumerate(prompts):
        assert_greedy(model, prompt, tokens_of(events, index), 6)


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


@pytest.mark.parametrize("parameters", [{}, SAMPLED | ADJUSTED | {"alternatives": 2, "score_prompt": True}])
def test_the_engine_gives_the_same_events_wherever_it_samples(tmp_path, parameters, monkeypatch):
    backend = load(save_tiny(tmp_path, *SERVED["llama"]), device=str(DEVICE), prefill_tokens=7, cache_tokens=64)
    prompts, runs = [list(range(5, 5 + length)) for length in (20, 1, 9)], []
    for backend.samples_on_device in (False, True):
        events = run_staggered(Engine(backend, 4), prompts, 16, **parameters)
        runs.append([event for event in events if isinstance(event, GeneratedToken)])
        monkeypatch.setattr("rollserve_engine.generation.sampler.Sampler.choose", None)
    for alone, together in zip(*runs, strict=True):
        assert (together.id, together.token_id, together.text) == (alone.id, alone.token_id, alone.text)
        assert together.logprob == pytest.approx(alone.logprob, abs=1e-4)
        if parameters:
            ours, theirs = ([(r.token_id, r.text) for r in token.scored.alternatives] for token in (together, alone))
            assert ours == theirs


@needs_gpu
@pytest.mark.parametrize("name", ["qwen3", "gpt2"])
def test_a_step_compiles_nothing_and_waits_once(tmp_path, name, monkeypatch):
    import triton

    backend = load(save_tiny(tmp_path, *SERVED[name]), device="cuda", max_batch_size=20, cache_tokens=8000)
    assert "Triton kernels" in backend.description
    compiled = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **details: compiled.append(details["repr"]))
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
            assert len(waits) == 1, [(wait.filename, wait.lineno) for wait in waits]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not compiled


@needs_gpu
def test_graphs_of_every_size_give_the_tokens_of_transformers(tmp_path):
    model, chance = transformers_model(save_tiny(tmp_path, *SERVED["qwen2"])), random.Random(0)
    backend = load(tmp_path, device="cuda", max_batch_size=20, cache_tokens=8000)
    assert "CUDA graphs" in backend.description
    prompts = [chance.choices(range(1, 400), k=chance.choice([1, 5, 40, 130, 200])) for _ in range(24)]
    events = run_staggered(Engine(backend, 20), prompts, 50)
    for index, prompt in enumerate(prompts):
        assert_greedy(model, prompt, tokens_of(events, index), 50)
    with torch.inference_mode():
        backend.submit([Chunk(0, [5], 0, [0], 1)])
        backend.collect()
    assert all(cache._replay for cache in backend.runner._cache.paged.values())


@needs_gpu
def test_wrong_graphs_are_disabled(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda self: None)
    description = load_and_compare(tmp_path, "llama")
    assert "Triton kernels" in description
    assert "graphs" not in description
    assert "CUDA graphs are disabled" in caplog.text


@needs_gpu
def test_a_sampled_stream_outlives_its_worker(start, tmp_path):
    directory = write_properties(tmp_path / "models/m/serving.properties", {"option.enforce_eager": "false"})
    save_tiny(directory, *SERVED["llama"][:1], SERVED["llama"][1] | {"max_position_embeddings": 4096})
    server = start().ready()
    assert "CUDA graphs" in server.log
    options = {"do_sample": True, "seed": 5, "top_p": 0.9, "repetition_penalty": 1.1, "ignore_eos_token": True}
    whole = server.stream("Hello", 1500, **options).read().records
    stream, (worker,) = server.stream("Hello", 1500, **options).read(5), server.workers()
    os.kill(worker["pid"], signal.SIGKILL)
    assert [r["token"]["id"] for r in stream.read().records] == [r["token"]["id"] for r in whole]
    assert server.workers()[0]["pid"] != worker["pid"]
