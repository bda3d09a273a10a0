"""Watches a load: shows its phase in the log, and notices when it stalls."""

import logging
import time
from collections.abc import Callable

from rollserve_engine.protocol.control import LoadProgress

from ..timers import Deadline

log = logging.getLogger("rollserve.load")

LOG_INTERVAL = 2.0
REMINDER_INTERVAL = 10.0


def describe(progress: LoadProgress) -> str:
    if not progress.total:
        counted = progress.unit == "bytes" and progress.done
        return f"{progress.phase}, {progress.done / 1e6:.0f} MB so far" if counted else progress.phase
    if progress.unit == "bytes":
        return f"{progress.phase}, {progress.done / 1e6:.0f} of {progress.total / 1e6:.0f} MB"
    return f"{progress.phase}, {progress.done} of {progress.total} {progress.unit}"


class LoadMonitor:
    def __init__(self, subject: str, phase: str, timeout: float, stalled: Callable[[str], object]) -> None:
        self.progress = LoadProgress(phase)
        self._subject, self._timeout, self._stalled = subject, timeout, stalled
        self._logged_at = 0.0
        self._stall = Deadline(timeout, self._give_up)
        self._reminder = Deadline(REMINDER_INTERVAL, self._remind)
        self._stall.restart()
        self._reminder.restart()
        self._stopped = False

    def report(self, progress: LoadProgress, *, shown: bool = True) -> None:
        if self._stopped or progress == self.progress:
            return
        self._stall.restart()
        if not shown:
            return
        if progress.phase != self.progress.phase or time.monotonic() - self._logged_at > LOG_INTERVAL:
            log.info("%s: %s", self._subject, describe(progress))
            self._logged_at = time.monotonic()
        self.progress = progress
        self._reminder.restart()

    def stop(self) -> None:
        self._stopped = True
        self._stall.stop()
        self._reminder.stop()

    def _remind(self) -> None:
        log.info("%s: still %s", self._subject, describe(self.progress))
        self._reminder.restart()

    def _give_up(self) -> None:
        self.stop()
        self._stalled(
            f"no progress for {self._timeout:g} s (option.model_loading_timeout) while {describe(self.progress)}"
        )
