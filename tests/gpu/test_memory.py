"""What running out of a card's memory costs, and how much of it a cache and torch's attention take."""

from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from rollserve_engine.backends.huggingface import cache_size
from rollserve_engine.backends.huggingface.backend import HuggingFaceBackend
from rollserve_engine.generation.engine import Engine
from rollserve_engine.kernels import reference
from rollserve_engine.kernels.interface import AttentionConfig, CacheShape, Span
from rollserve_engine.protocol.config import EngineConfig
from rollserve_engine.protocol.generate import Failed, Generate, Preempted
from rollserve_engine.protocol.sampling_params import SamplingParams
from rollserve_engine.runners.base import CacheBytes
from rollserve_engine.runners.fused import FusedRunner
from tests.gpu.loading import load
from tests.support.checkpoints import FALLBACK, SERVED, assert_greedy, save_tiny, transformers_model
from tests.support.gpu import DEVICE, HAS_GPU
from tests.support.in_process import run_steps, tokens_of
from tests.support.server import write_properties

GIB = 1 << 30


def run_out(*_):
    if HAS_GPU:
        torch.empty(1 << 45, device=DEVICE)
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 131072.00 GiB")


class TooLarge:
    """For `option.backend_class`."""

    @staticmethod
    def load(config, report):
        FusedRunner.__init__ = run_out
        return HuggingFaceBackend.load(config, report)


@pytest.mark.slow
def test_a_load_that_runs_out_gives_sagemakers_507_and_tries_no_other_runner(start, tmp_path):
    settings = {"option.backend_class": f"{__name__}:TooLarge", "load_on_devices": 0}
    folder = save_tiny(write_properties(tmp_path / "models/m/serving.properties", settings), *SERVED["llama"])
    server = start(variables={"SAGEMAKER_MULTI_MODEL": "true"}).ready()
    reply = server.post({"model_name": "m", "url": str(folder)}, "/models")
    assert (reply.status_code, "CUDA out of memory" in reply.text) == (507, True), reply.text
    assert "runner is disabled" not in server.log


def limit_steps(backend, monkeypatch, fits):
    """A step that does not fit fails late, when it has written to its caches."""
    forward = backend.runner.forward

    def limited(batch):
        logits = forward(batch)
        return logits if fits(batch) else run_out()

    monkeypatch.setattr(backend.runner, "forward", limited)


def generate(engine, prompts, length):
    for index, prompt in enumerate(prompts):
        engine.add(Generate(index, prompt, SamplingParams(length, ignore_eos=True)))
    return run_steps(engine)


@pytest.mark.parametrize(
    "name", ["llama", *(pytest.param(name, marks=pytest.mark.slow) for name in ("mistral", "qwen3_next", "bloom"))]
)
def test_a_step_that_runs_out_costs_a_preemption(tmp_path, monkeypatch, name):
    model = transformers_model(save_tiny(tmp_path, *(SERVED | FALLBACK)[name]))
    backend, prompts = load(tmp_path, prefill_tokens=32), [list(range(5, 5 + length)) for length in (20, 3, 9, 1)]
    limit_steps(backend, monkeypatch, lambda batch: len(batch.token_ids) <= 6 and len(batch.chunks) <= 2)
    events = generate(engine := Engine(backend, 4), prompts, 8)
    assert Preempted in map(type, events)
    for index, prompt in enumerate(prompts):
        assert_greedy(model, prompt, tokens_of(events, index), 8, eos_token_id=None)
    assert (engine.scheduler.max_running, engine.scheduler.prefill_tokens) == (4, 32)

    limit_steps(backend, monkeypatch, lambda batch: int(batch.positions.max()) < 18)
    events = generate(engine, prompts[:2], 8)
    (failure,) = (event for event in events if isinstance(event, Failed))
    assert (failure.id, len(tokens_of(events, 1))) == (0, 8)
    assert "out of memory even in a step of its own" in failure.message


@pytest.mark.parametrize(
    ("free", "options", "expected"),
    [
        (64, {}, 55.5),  # nine tenths of the card, less the weights and the context
        (64, {"free_memory": 20 * GIB}, 20),
        (28, {"gpu_memory_utilization": 0.45}, 19.5),  # Another worker has its own 0.45.
        (10, {}, 8),
        (1, {"min_cache_tokens": 512}, 0.5),
    ],
)
def test_a_cache_keeps_to_the_budget_and_to_its_own_share(monkeypatch, free, options, expected):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda gpu: (free * GIB, 80 * GIB))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda gpu: 16 * GIB)
    kernels = SimpleNamespace(device=torch.device("cuda"))
    runner = SimpleNamespace(kernels=kernels, cache_bytes=lambda: CacheBytes(per_token=1 << 20))
    size = cache_size._cache_size(EngineConfig("", 32, 1, **options), runner, 8192, 0)
    assert size.blocks * 16 / 1024 == pytest.approx(expected, abs=0.05)


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.elements = max(self.elements, result.numel())
        return result


@pytest.mark.parametrize("window", [None, 40])
def test_torchs_attention_holds_no_whole_matrix_of_scores(monkeypatch, window):
    monkeypatch.setattr(reference, "SCORES_AT_ONCE", 10_000)
    rule, (q, k, v) = AttentionConfig(0.3, window), torch.randn(3, 512, 2, 8, device=DEVICE)
    cache, out = reference.TorchCache([CacheShape(2, 8, 8)], 32, DEVICE, torch.float32), torch.empty_like(q)
    with LargestTensor() as largest:
        for rows in (slice(0, 200), slice(200, 512)):
            cache.begin_step([Span(rows.start, rows.stop - rows.start, range(32))])
            cache.attend(0, q[rows], k[rows], v[rows], out[rows], rule)[0]()
    assert largest.elements <= 10_000
    distance = (torch.arange(512)[:, None] - torch.arange(512)).to(DEVICE)
    torch.testing.assert_close(out, reference.attention(q[None], k[None], v[None], distance[None], rule)[0])
