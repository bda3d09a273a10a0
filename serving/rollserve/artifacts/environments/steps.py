"""Builds a folder in the cache of environments, by commands whose progress is watched."""

import logging
import re
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from rollserve_engine.protocol.control import LoadProgress
from rollserve_engine.storage.cache import CacheEntry, Report, cache_directory, digest, sizes_in

from ...errors import LoadFailed
from ...processes import ChildProcess

log = logging.getLogger("rollserve.load")

CREDENTIALS = re.compile(r"(?<=://)[^/\s]+@")
POLL = 1.0
LAST_LINES = 25
MAX_LINE_LENGTH = 500


def cached_build(kind: str, key: object, build: Callable[[Path], None], report: Report) -> Path:
    """The folder for this key, which holds all that the build depends on. `build` fills an empty one if need be."""
    root = cache_directory("environments", "DJL_VENV_DIR")
    entry = CacheEntry(root / f"{kind}-{digest(key)}", report)
    if ready := entry.ready:
        return ready
    try:
        with entry.lock("waiting for another build of the same environment"):
            return entry.build_in_place(build)
    except OSError as error:
        advice = "set ROLLSERVE_CACHE_DIR to a folder that can be written"
        raise LoadFailed(f"cannot write to {root}: {error.strerror}; {advice}") from error


class StepFailed(LoadFailed):
    pass


@dataclass(frozen=True)
class Steps:
    folder: Path  # whose growth is the sign of progress
    report: Report
    timeout: float  # for the time without progress

    def run(self, phase: str, command: Sequence[str], variables: Mapping[str, str], cwd: Path | None = None) -> None:
        """Raises StepFailed with the command's last lines of output."""

        def log_line(line: str) -> None:
            # pip's retries are the likeliest reason for a stall, so they are shown before it times out.
            log.log(logging.WARNING if "Retrying" in line else logging.DEBUG, "%s: %s", phase, line)

        self.report(LoadProgress(phase))
        scratch = self.folder / "tmp"  # so that downloads count, and are cleared away with a build that was killed
        scratch.mkdir(exist_ok=True)
        variables = {**variables, "TMPDIR": str(scratch), "PYTHONUNBUFFERED": "1"}
        process = ChildProcess(
            command, variables, log_line, clean=_clean, keep_lines=LAST_LINES, watchdog=True, cwd=cwd or scratch
        )
        try:
            finished = self._watch(phase, process)
        finally:
            process.close_stdin()  # The watchdog kills it.
            process.wait()
        lines = list(process.last_lines)
        if not finished:
            stall = f"no progress for {self.timeout:g} s (option.model_loading_timeout) while {phase}"
            raise LoadFailed("\n".join([stall, *lines]))
        if process.status:
            raise StepFailed("\n".join([f"{phase} failed:", *(lines or [f"exit status {process.status}"])]))

    def _watch(self, phase: str, process: ChildProcess) -> bool:
        size, grown_at = 0, time.monotonic()
        while time.monotonic() - grown_at < self.timeout:
            if process.wait(POLL):
                return True
            if size != (size := sum(sizes_in(self.folder).values())):
                grown_at = time.monotonic()
                self.report(LoadProgress(phase, size, 0, "bytes"))
        return False


def _clean(line: str) -> str:
    return "" if line.startswith("Requirement already satisfied") else CREDENTIALS.sub("***@", line)[:MAX_LINE_LENGTH]
