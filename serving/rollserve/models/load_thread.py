"""Runs the blocking steps of a load, each in a thread, and watches their progress."""

import asyncio
import contextlib
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from rollserve_engine.protocol.control import LoadProgress

from ..artifacts.cache import Report
from ..artifacts.downloads import Downloads, use_downloads
from ..config.properties import ConfigError
from ..errors import LoadFailed, ServingError
from ..replicas.progress import LoadMonitor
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
        outcome: asyncio.Future[Result | LoadFailed] = self._loop.create_future()
        self.monitor = monitor = LoadMonitor(
            self._title, "finding its files", stall_timeout, lambda stall: self.stop(LoadFailed(stall))
        )

        def report(progress: LoadProgress) -> None:
            if self._stopped.done():
                raise LoadFailed("the load was given up")
            self._loop.call_soon_threadsafe(monitor.report, progress)

        def work() -> None:
            result = self._attempt(step, report)
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                self._loop.call_soon_threadsafe(outcome.set_result, result)

        try:
            if not self._stopped.done():
                # Not the loop's executor, which would make the server's exit wait for a download.
                threading.Thread(target=work, daemon=True).start()
                either: list[asyncio.Future[Any]] = [outcome, self._stopped]
                await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        finally:
            monitor.stop()
            self.monitor = None
        result = self._stopped.result() if self._stopped.done() else outcome.result()
        if isinstance(result, ServingError):
            raise result
        return result

    def _attempt(self, step: Callable[[Report], Result], report: Report) -> Result | LoadFailed:
        use_downloads(self._downloads)
        try:
            return step(report)
        except LoadFailed as error:
            return type(error)(hide_credentials(str(error)))
        except ConfigError as error:
            return LoadFailed(hide_credentials(str(error)))
        except Exception as error:
            return LoadFailed(hide_credentials(f"{type(error).__name__}: {error}"))
