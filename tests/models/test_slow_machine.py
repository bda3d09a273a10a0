"""What may be slow during a load does not run on the event loop."""

import asyncio
import threading

import pytest

from rollserve.config.server import load_server_config
from rollserve.errors import OutOfMemory
from rollserve.metrics import Metrics
from rollserve.models.model import Origin, ServerContext
from rollserve.models.registry import Registry
from rollserve.models.store import locate
from rollserve.planning import planner
from rollserve.planning.placement import Gpu
from rollserve.replicas import gpu_memory
from rollserve.replicas.launcher import Launcher
from tests.support.origins import properties, write_files, zip_of
from tests.support.server import scripted_model

GPUS = [Gpu("GPU-a", 10**10)]


def registry_with(gpus):
    return Registry(ServerContext(load_server_config(None, [], {}), Launcher(2, gpus), Metrics(), lambda: None))


def recording(function, threads):
    def call(*arguments):
        threads.append(threading.current_thread())
        return function(*arguments)

    return call


def test_nvidia_smi_runs_in_a_thread_and_again_after_a_worker_has_changed(tmp_path, monkeypatch):
    threads = []
    monkeypatch.setattr(gpu_memory, "find_gpus", recording(lambda: GPUS, threads))

    async def scenario():
        registry = registry_with(GPUS)
        greedy = scripted_model(tmp_path / "greedy", {"gpu.required_memory_mb": 6000, "gpu.reserved_memory_mb": 5000})
        with pytest.raises(OutOfMemory, match=r"6000 MB \(gpu.required_memory_mb\).*gpu.reserved_memory_mb keeps 5000"):
            await registry.add(locate(str(greedy), tmp_path), Origin.API).load()
        memory, readings = registry.context.launcher.gpu_memory, len(threads)
        memory.invalidate()
        assert not memory.poll()
        await memory.update()
        assert len(threads) > readings > 0
        await registry.shut_down(0)

    asyncio.run(scenario())
    assert threading.main_thread() not in threads


def test_a_models_files_are_read_in_a_thread(tmp_path, monkeypatch):
    threads = []
    monkeypatch.setattr(planner, "read_settings", recording(planner.read_settings, threads))
    places = [
        scripted_model(tmp_path / "m", {"minWorkers": 0}),
        write_files(tmp_path, {"packed.zip": zip_of(properties(minWorkers=0))}) / "packed.zip",
    ]

    async def scenario():
        registry = registry_with([])
        for source in (locate(str(place), tmp_path) for place in places):
            await registry.add(source, Origin.API, await registry.context.planner_for(source)).load()
        await registry.shut_down(0)

    asyncio.run(scenario())
    assert [thread is threading.main_thread() for thread in threads] == [False, False]


def test_a_failed_reading_of_the_gpus_leaves_their_memory_unknown(monkeypatch):
    def fail():
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(gpu_memory, "find_gpus", fail)
    memory = gpu_memory.GpuMemory()
    asyncio.run(memory.update())
    assert (memory.poll(), memory.free_bytes) == (True, {})
