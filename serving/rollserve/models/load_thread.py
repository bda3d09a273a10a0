"""Runs the blocking steps of a load, each in a thread, and watches their progress."""

import asyncio
from collections.abc import Callable
from typing import Any, TypeVar

from rollserve_engine.protocol.control import LoadProgress
from rollserve_engine.storage.cache import Report

from ..artifacts.downloads import Downloads, use_downloads
from ..config.properties import ConfigError
from ..errors import LoadFailed, ServingError
from ..replicas.progress import LoadMonitor
from ..threads import in_thread
from ..urls import hide_credentials

Result = TypeVar("Result")


class LoadThread:
    def __init__(self, title: str, downloads: Downloads) -> None:
        self._title, self._downloads = title, downloads
        self._loop = asyncio.get_running_loop()
        self._stopped: asyncio.Future[ServingError] = self._loop.create_future()
        self.monitor: LoadMonitor | None = None

    def stop(self, reason: ServingError) -> None:
        """The step in hand ends with this error at once, and its thread at its next report."""
        if not self._stopped.done():
            self._stopped.set_result(reason)

    async def run(self, step: Callable[[Report], Result], stall_timeout: float) -> Result:
        """`stall_timeout` bounds the time without progress."""
        if self._stopped.done():
            raise self._stopped.result()
        self.monitor = monitor = LoadMonitor(
            self._title, "finding its files", stall_timeout, lambda stall: self.stop(LoadFailed(stall))
        )

        def report(progress: LoadProgress) -> None:
            if self._stopped.done():
                raise LoadFailed("the load was given up")
            self._loop.call_soon_threadsafe(monitor.report, progress)

        outcome: asyncio.Future[Any] = asyncio.ensure_future(in_thread(lambda: self._attempt(step, report)))
        try:
            await asyncio.wait([outcome, self._stopped], return_when=asyncio.FIRST_COMPLETED)
        finally:
            outcome.cancel()
            monitor.stop()
            self.monitor = None
        result: Result | ServingError = self._stopped.result() if self._stopped.done() else outcome.result()
        if isinstance(result, ServingError):
            raise result
        return result

    def _attempt(self, step: Callable[[Report], Result], report: Report) -> Result | LoadFailed:
        use_downloads(self._downloads)
        try:
            return step(report)
        except LoadFailed as error:
            return type(error)(hide_credentials(str(error)))
        except Exception as error:
            kind = "" if isinstance(error, ConfigError) else f"{type(error).__name__}: "
            return LoadFailed(hide_credentials(f"{kind}{error}"))
