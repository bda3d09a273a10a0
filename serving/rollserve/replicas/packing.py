"""Fills the packed cache ahead of time, by loading a model once."""

import asyncio
from dataclasses import replace

from rollserve_engine.protocol.base import Message
from rollserve_engine.protocol.control import Ready

from ..errors import LoadFailed
from ..planning.mode import Mode, needs_checkpoint
from ..planning.placement import Device
from ..planning.spec import ModelSpec
from .engine_config import engine_config
from .launcher import Launcher
from .worker import Worker


def can_be_packed(spec: ModelSpec) -> bool:
    settings = spec.settings
    is_ours = not (settings.backend_class or settings.names_petals or settings.trust_remote_code)
    is_generated = spec.plan.mode is Mode.ROLLING and needs_checkpoint(settings, spec.plan.code)
    return bool(spec.packed_cache) and is_ours and is_generated


class _Load:
    def __init__(self) -> None:
        self.ended: asyncio.Future[str | None] = asyncio.get_running_loop().create_future()

    def on_worker_ready(self, worker: Worker) -> None:
        worker.stop()

    def on_message(self, worker: Worker, message: Message) -> None:
        pass

    def on_worker_exit(self, worker: Worker, fault: str | None) -> None:
        self.ended.set_result(fault)


async def pack(spec: ModelSpec) -> Ready:
    """For one worker on this machine's CPU. No handler is run. Raises LoadFailed."""
    assert spec.packed_cache
    launcher, load, device, cache = Launcher(gpus=[]), _Load(), Device(), replace(spec.packed_cache, is_shared=True)
    parallel = launcher.parallelism(spec, device)
    threads = max(1, launcher.cores // parallel.ranks)
    configs = [engine_config(spec, device, parallel, rank, threads, 1) for rank in range(parallel.ranks)]
    configs = [replace(config, handling=None, prefix_cache=None, packed_cache=cache) for config in configs]
    worker = Worker(spec.name, device, configs, lambda *how: launcher.spawn(spec, device, *how), spec.settings, load)
    fault = await load.ended
    if not worker.ready:
        raise LoadFailed(str(fault) if worker.startup_failure else f"the worker {fault}")
    return worker.ready
