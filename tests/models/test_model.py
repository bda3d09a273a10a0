"""A model's life, in process and with no worker."""

import asyncio

import pytest

from rollserve.config.server import load_server_config
from rollserve.errors import LoadFailed, QueueFull, Unavailable
from rollserve.metrics import Metrics
from rollserve.models.model import Context, Model, Origin
from rollserve.models.sources import locate
from rollserve.workers.launcher import Launcher
from tests.support.server import scripted_model, write_properties


def model_at(url, home):
    config = load_server_config(None, [], {"MODEL_SERVER_HOME": str(home)})
    return Model(locate(str(url), home), Origin.API, Context(config, Launcher(), Metrics(), lambda: None))


async def waiting_for(model, count):
    tasks = [asyncio.create_task(model.blueprint()) for _ in range(count)]
    await asyncio.sleep(0)
    return tasks


def test_callers_wait_for_the_files_within_the_queues_size(tmp_path):
    async def scenario():
        model = model_at(scripted_model(tmp_path / "m", {"minWorkers": 0, "job_queue_size": 2}), tmp_path)
        leaves, stays = await waiting_for(model, 2)
        with pytest.raises(QueueFull, match="job_queue_size"):
            await model.blueprint()
        leaves.cancel()
        await model.load()
        assert (await stays).directory == tmp_path / "m"
        assert (await model.blueprint(), model.callers_waiting) == (await stays, 0)

    asyncio.run(scenario())


def test_callers_are_told_of_a_failed_load_and_of_a_close(tmp_path):
    async def scenario():
        directory = write_properties(tmp_path / "m/serving.properties", {})
        failing, closing = model_at(directory, tmp_path), model_at(directory, tmp_path)
        (first,), (second,) = await waiting_for(failing, 1), await waiting_for(closing, 1)
        with pytest.raises(LoadFailed):
            await failing.load()
        await closing.close("it was unloaded", None)
        with pytest.raises(Unavailable, match=r"has no config\.json"):
            await first
        with pytest.raises(Unavailable, match="it was unloaded"):
            await second

    asyncio.run(scenario())
