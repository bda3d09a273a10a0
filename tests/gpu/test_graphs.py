"""Steps that are replayed as CUDA graphs. Without a GPU, `tests/support/graphs.py` stands in for each."""

import random

import pytest
import torch

from rollserve_engine.generation.engine import Engine
from rollserve_engine.generation.sequence import Chunk
from tests.gpu.loading import load, load_and_compare
from tests.support.checkpoints import SERVED, assert_greedy, save_tiny, transformers_model
from tests.support.gpu import HAS_GPU
from tests.support.in_process import run_staggered, tokens_of

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", ["qwen2", "qwen3_next"])
def test_graphs_of_every_size_give_the_tokens_of_transformers(tmp_path, triton, name):
    model, chance = transformers_model(save_tiny(tmp_path, *SERVED[name])), random.Random(0)
    lengths, length = (chance.choices([1, 5, 40, 130, 200], k=24), 50) if HAS_GPU else ([3, 1, 2], 6)
    sizes = {"max_batch_size": 20, "cache_tokens": 8000, "prefill_tokens": None} if HAS_GPU else {}
    backend = load(tmp_path, cuda_graphs=True, **sizes)
    assert "CUDA graphs" in backend.description
    prompts = [chance.choices(range(1, 400), k=count) for count in lengths]
    events = run_staggered(Engine(backend, sizes.get("max_batch_size", 4)), prompts, length)
    for index, prompt in enumerate(prompts):
        assert_greedy(model, prompt, tokens_of(events, index), length)
    with torch.inference_mode():
        backend.submit([Chunk(0, [5], 0, [0], 1)])
        backend.collect()
    assert all(cache._replay for cache in backend.runner._cache.paged.values())


def test_wrong_graphs_are_disabled(tmp_path, triton, monkeypatch, caplog):
    monkeypatch.setattr("rollserve_engine.kernels.cuda.cache.Recorder", lambda device: lambda run: lambda: None)
    description = load_and_compare(tmp_path, "llama", cuda_graphs=True)
    assert "Triton kernels" in description
    assert "graphs" not in description
    assert "CUDA graphs are disabled" in caplog.text
