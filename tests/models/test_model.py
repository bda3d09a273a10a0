"""A model's life."""

import asyncio
from pathlib import Path

import psutil
import pytest

from rollserve.api.management.descriptions import describe
from rollserve.config.server import load_server_config
from rollserve.errors import LoadFailed, QueueFull, Unavailable
from rollserve.metrics import Metrics
from rollserve.models.model import Model, Origin, ServerContext
from rollserve.models.store import locate
from rollserve.replicas.launcher import Launcher
from tests.support.origins import write_files
from tests.support.scripted import prompt
from tests.support.server import TIMEOUT, is_gone, scripted_model, text_of, wait_until, write_properties


def model_at(url, home):
    config = load_server_config(None, [], {"MODEL_SERVER_HOME": str(home)})
    return Model(locate(str(url), home), Origin.API, ServerContext(config, Launcher(), Metrics(), lambda: None))


async def waiting_for(model, count):
    tasks = [asyncio.create_task(model.spec()) for _ in range(count)]
    await asyncio.sleep(0)
    return tasks


def test_callers_wait_for_the_files_within_the_queues_size(tmp_path):
    async def scenario():
        model = model_at(scripted_model(tmp_path / "m", {"minWorkers": 0, "job_queue_size": 2}), tmp_path)
        leaves, stays = await waiting_for(model, 2)
        with pytest.raises(QueueFull, match="job_queue_size"):
            await model.spec()
        leaves.cancel()
        await model.load()
        assert (await stays).directory == tmp_path / "m"
        assert (await model.spec(), model.callers_waiting) == (await stays, 0)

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


def test_an_entry_point_may_be_a_url(tmp_path, site):
    async def scenario():
        url = site.put("/mine.py", "async def handle(inputs): ...")
        model = model_at(
            write_properties(tmp_path / "m/serving.properties", {"option.entryPoint": url, "minWorkers": 0}), tmp_path
        )
        await model.load()
        return (await model.spec()).plan

    plan = asyncio.run(scenario())
    assert (plan.mode, Path(plan.code.entry).name, Path(plan.code.entry).is_file()) == ("async", "mine.py", True)


def test_a_plain_model_is_described_with_its_dynamic_batch(tmp_path):
    async def scenario():
        write_files(tmp_path / "m", {"model.py": "def handle(inputs): ..."})
        settings = {"batch_size": 4, "max_batch_delay": 25, "minWorkers": 0}
        model = model_at(write_properties(tmp_path / "m/serving.properties", settings), tmp_path)
        await model.load()
        (described,) = describe(model)["models"]
        assert [described[key] for key in ("mode", "batchSize", "maxBatchDelayMillis")] == ["plain", 4, 25]

    asyncio.run(scenario())


def test_sigterm_while_one_of_two_workers_loads_lets_the_others_stream_finish(start, tmp_path, gate):
    server = start(model={"minWorkers": 2, "option.load_gate": (door := tmp_path / "door")}).listening()
    late = psutil.Process(wait_until(lambda: server.workers()[1:])[0]["pid"])
    late.suspend()
    door.touch()
    stream = server.stream(prompt(say="ab", hold=f"1:{gate}")).read(1)
    door.unlink()
    late.resume()
    assert (server.describe()["status"], len(server.workers(status="READY"))) == ("PENDING", 1)
    server.process.terminate()
    server.wait_for_log("SIGTERM: finishing")
    gate.touch()
    assert (text_of(stream.read().records), server.process.wait(TIMEOUT), is_gone(late.pid)) == ("ab", 0, True)
