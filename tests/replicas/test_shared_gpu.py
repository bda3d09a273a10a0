"""Workers that share a card. The card is a folder, in which each worker notes the bytes that it has taken."""

import asyncio
import json
import os
from dataclasses import replace
from pathlib import Path

import pytest

from rollserve.config.server import load_server_config
from rollserve.errors import OutOfMemory
from rollserve.models.model import Origin
from rollserve.models.store import locate
from rollserve.planning.placement import Device, Gpu, Machine, ParallelConfig
from rollserve.planning.planner import Planner
from rollserve.replicas import gpu_memory, launcher
from rollserve.replicas.engine_config import engine_config
from rollserve.replicas.needs import STEP_BYTES, Need, cache_share
from tests.models.test_slow_machine import registry_with
from tests.support.origins import write_sparse_weights
from tests.support.scripted import ScriptedBackend
from tests.support.server import REPOSITORY, is_gone, write_properties

GB = 10**9
# In float32 a token takes 100 kB.
CONFIG = {"model_type": "llama", "num_hidden_layers": 125, "num_attention_heads": 1, "hidden_size": 100}
CONFIG |= {"max_position_embeddings": 32768}
TOKEN_BYTES = 100_000


class Allocating(ScriptedBackend):
    def __init__(self, config):
        tokens, weights = config.free_memory // TOKEN_BYTES, Path(config.model_path, "model.safetensors")
        Path(config.extra["card"], str(os.getpid())).write_text(str(weights.stat().st_size + tokens * TOKEN_BYTES))
        super().__init__(replace(config, cache_tokens=tokens))


@pytest.fixture
def card(tmp_path, monkeypatch):
    """Runs a scenario with a function that loads a model of so many GB, on a card of 80."""
    (folder := tmp_path / "card").mkdir()

    def find_gpus():
        held = (int(file.read_text() or 0) for file in folder.iterdir() if not is_gone(int(file.name)))
        return [Gpu("GPU-a", 80 * GB - sum(held))]

    monkeypatch.setattr(gpu_memory, "find_gpus", find_gpus)
    # Named in the settings, a back end of one's own would get no estimate of its memory.
    allocating = {"backend_class": f"{__name__}:Allocating", "extra": {"card": str(folder)}}
    monkeypatch.setattr(launcher, "engine_config", lambda *given: replace(engine_config(*given), **allocating))
    monkeypatch.setenv("PYTHONPATH", str(REPOSITORY), prepend=os.pathsep)

    async def run(scenario):
        registry = registry_with(find_gpus())

        def load(name, size, **settings):
            model = registry.add(locate(str(checkpoint(tmp_path / name, size, settings)), tmp_path), Origin.API)
            return caches_of(model)

        try:
            await scenario(load)
        finally:
            await registry.shut_down(0)

    return lambda scenario: asyncio.run(run(scenario))


def checkpoint(folder, size, settings):
    write_properties(folder / "serving.properties", settings)
    (folder / "config.json").write_text(json.dumps(CONFIG))
    (folder / "tokenizer.json").write_text("{}")
    write_sparse_weights(folder / "model.safetensors", size * GB)
    return folder


async def caches_of(model):
    await model.load()
    return [worker.ready.cache_tokens * TOKEN_BYTES / GB for worker in model.pool.workers]


@pytest.mark.slow
def test_a_model_that_comes_later_finds_room_and_one_that_cannot_is_told_why(card):
    async def scenario(load):
        assert await load("first", 16) == [pytest.approx(31, abs=1)]
        assert await load("second", 16) == [pytest.approx(7, abs=1)]
        with pytest.raises(OutOfMemory, match=r"other workers' caches hold 3\d{4} MB"):
            await load("third", 16)

    card(scenario)


@pytest.mark.slow
def test_workers_that_load_together_each_get_a_cache(card):
    async def scenario(load):
        small, large = await asyncio.gather(load("small", 2, minWorkers=2), load("large", 50))
        assert len(small) == 2
        assert min(*small, *large) > 3

    card(scenario)


@pytest.fixture
def need(tmp_path_factory):
    def need(size, **options):
        folder = checkpoint(tmp_path_factory.mktemp("m"), size, {f"option.{key}": options[key] for key in options})
        planner = Planner(locate(str(folder), folder), folder, load_server_config(None, [], {}), Machine(2, 1))
        return Need(planner.prepare(lambda progress: None), Device((0,)), ParallelConfig())

    return need


def test_spare_memory_is_divided(need):
    def share(own, spare, certain=(), possible=()):
        return cache_share(own, spare * GB + STEP_BYTES, 0, certain, possible) / GB

    usual, greedy, half = need(16), need(16, gpu_memory_utilization=0.9), need(16, gpu_memory_utilization=0.45)
    beside = (usual.footprint.total + STEP_BYTES) / GB
    assert (share(usual, 60), share(greedy, 60), share(need(16, kv_cache_tokens=4096), 60)) == (30, 60, 0)
    assert share(usual, 5) == 5  # It has less than a batch of short prompts needs.
    assert share(usual, 60, [usual]) == share(usual, 60, [], [usual]) == pytest.approx((60 - beside) / 3)
    assert share(half, 60, [greedy]) == pytest.approx((60 - beside) / 3)
    assert share(usual, 18, [usual]) < 1 < share(usual, 18, [], [usual])
    assert share(usual, 60, [], [need(1)] * 50) > 0.6  # A crowd of models on demand leaves it 8,192 tokens.
