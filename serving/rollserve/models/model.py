"""One version of one model, from its settings to a pool that serves it."""

import asyncio
import logging
import os
import threading
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, StrEnum, auto

from rollserve_engine.protocol.messages import LoadProgress

from ..config.entries import ConfigError
from ..config.model import load_model_config
from ..config.model_settings import ModelSettings
from ..config.server import ServerConfig
from ..errors import LoadFailed, QueueFull, ServingError, Unavailable
from ..metrics import Metrics, ModelMetrics
from ..workers.blueprint import Blueprint
from ..workers.launcher import Launcher
from ..workers.placement import placement_warnings, plan_groups
from ..workers.pool import Pool
from ..workers.progress import LoadMonitor
from ..workers.worker import State
from .preparation import prepare
from .sources import Source

log = logging.getLogger("rollserve.model")

Fetched = Blueprint | ServingError


class Origin(Enum):
    STARTUP = auto()
    WATCH = auto()
    API = auto()


class Health(StrEnum):
    PENDING = "PENDING"
    HEALTHY = "Healthy"
    UNHEALTHY = "Unhealthy"
    FAILED = "FAILED"


@dataclass(frozen=True)
class Context:
    """What all models of a server share."""

    config: ServerConfig
    launcher: Launcher
    metrics: Metrics
    gave_up: Callable[[], object]


class Model:
    def __init__(self, source: Source, origin: Origin, context: Context) -> None:
        """Reads the settings; raises ConfigError if they cannot be used."""
        self.source, self.origin, self._context = source, origin, context
        self.name, self.version = source.name, source.version
        self.title = f"{self.name}:{self.version}" if self.version else self.name
        self.labels = (self.name, self.version or "")
        self._loaded = False
        self._download: LoadMonitor | None = None
        self._files: asyncio.Future[Fetched] = asyncio.get_running_loop().create_future()
        self.callers_waiting = 0  # for the files

        resolved = load_model_config(source.directory, source.overrides, os.environ, context.config.model_defaults)
        self.settings: ModelSettings = resolved.settings
        groups = plan_groups(self.settings, len(context.launcher.gpus))
        log.info("%s: loading %s", self.title, source.url)
        for line in resolved.in_force():
            log.info("%s:   %s", self.title, line)
        for warning in resolved.warnings + placement_warnings(self.settings, groups):
            log.warning("%s: %s", self.title, warning)
        log.info("%s: workers: %s", self.title, ", ".join(f"{g.least} to {g.most} on {g.device}" for g in groups))

        log_every = self.settings.metrics_aggregation if self.settings.log_model_metric else None
        self.pool = Pool(
            self.title,
            self.settings,
            groups,
            context.launcher,
            ModelMetrics(context.metrics, self.labels, log_every),
            never_give_up=context.config.settings.health_check_override,
            gave_up=context.gave_up,
        )

    @property
    def health(self) -> Health:
        if self.pool.failure:
            return Health.FAILED
        if not self._loaded:
            return Health.PENDING
        return Health.HEALTHY if self.pool.at_strength and not self.pool.trouble else Health.UNHEALTHY

    @property
    def can_serve(self) -> bool:
        """With no worker by choice, a request starts one."""
        if self.health is Health.UNHEALTHY:
            return self.pool.ready_count() > 0 and not self.pool.trouble
        return self.health is Health.HEALTHY

    @property
    def progress(self) -> LoadProgress | None:
        monitors = [self._download, *(worker.monitor for worker in self.pool.workers if worker.state is State.LOADING)]
        return next((monitor.progress for monitor in monitors if monitor), None)

    async def blueprint(self) -> Blueprint:
        """Waits until the files are here. Before that, `settings` and `pool` are provisional."""
        if not self._files.done():
            if self.callers_waiting >= (limit := self.settings.job_queue_size):
                raise QueueFull(f"the queue is full: at most {limit} request(s) may wait (job_queue_size)")
            self.callers_waiting += 1
            try:
                await asyncio.shield(self._files)
            finally:
                self.callers_waiting -= 1
        outcome = self._files.result()
        if isinstance(outcome, ServingError):
            raise Unavailable(f"model {self.title} is not available: {outcome}")
        return outcome

    async def load(self) -> None:
        try:
            await self.pool.start(await self._fetch_files())
        except LoadFailed as error:
            log.error("%s failed to load: %s", self.title, error)
            self.pool.fail(error)
            raise
        self._loaded = True

    async def close(self, reason: str, grace: float | None) -> None:
        if not self._loaded:  # The wait for a load has no bound, but a worker that is ready may have work.
            grace = grace if self.pool.ready_count() else 0
            self._settle_files(Unavailable(reason))
        await self.pool.close(reason, grace)

    def _settle_files(self, outcome: Fetched) -> None:
        if not self._files.done():
            self._files.set_result(outcome)

    async def _fetch_files(self) -> Blueprint:
        loop, timeout = asyncio.get_running_loop(), self.settings.model_loading_timeout
        self._download = monitor = LoadMonitor(
            self.title, "finding its files", timeout, lambda stall: self._settle_files(LoadFailed(stall))
        )

        def report(progress: LoadProgress) -> None:
            loop.call_soon_threadsafe(monitor.report, progress)

        def run() -> None:
            outcome: Fetched
            try:
                outcome = prepare(self.title, self.settings, self.source.directory, report)
            except ConfigError as error:
                outcome = LoadFailed(str(error))
            except Exception as error:
                outcome = error if isinstance(error, LoadFailed) else LoadFailed(f"{type(error).__name__}: {error}")
            loop.call_soon_threadsafe(self._settle_files, outcome)

        # Not the loop's executor, which would make the server's exit wait for a download.
        threading.Thread(target=run, daemon=True).start()
        try:
            outcome = await asyncio.shield(self._files)
        finally:
            monitor.stop()
            self._download = None
        if isinstance(outcome, ServingError):
            raise outcome
        return outcome
