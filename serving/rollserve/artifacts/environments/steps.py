"""Runs the commands of a build: with progress, with a limit on stalling, and never beyond our own life."""

import contextlib
import logging
import re
import subprocess
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from rollserve_engine.protocol.control import LoadProgress

from ...errors import LoadFailed
from .cache import POLL, bytes_under

log = logging.getLogger("rollserve.load")

# Becomes the command, beside a watcher that kills the whole process group when our end of its input closes.
TETHER = 'exec 3<&0; (read _ <&3; kill -s KILL 0) >/dev/null 2>&1 & exec "$@" 3<&- </dev/null'
CREDENTIALS = re.compile(r"(?<=://)[^/\s]+@")
LAST_LINES = 25
LONGEST_LINE = 500


class StepFailed(LoadFailed):
    pass


@dataclass(frozen=True)
class Steps:
    folder: Path  # whose growth is the sign of progress
    report: Callable[[LoadProgress], None]
    timeout: float

    def run(self, phase: str, command: Sequence[str], variables: Mapping[str, str], cwd: Path | None = None) -> None:
        """Raises StepFailed with the command's own last words."""
        self.report(LoadProgress(phase))
        scratch = self.folder / "tmp"  # so that downloads count, and are cleared away with a build that was killed
        scratch.mkdir(exist_ok=True)
        lines: deque[str] = deque(maxlen=LAST_LINES)
        process = subprocess.Popen(
            ["/bin/sh", "-c", TETHER, "sh", *command],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            cwd=cwd or scratch,
            env={**variables, "TMPDIR": str(scratch), "PYTHONUNBUFFERED": "1"},
            process_group=0,
        )
        assert process.stdin
        reader = threading.Thread(target=_listen, args=(process.stdout, phase, lines), daemon=True)
        reader.start()
        try:
            finished = self._watch(phase, process)
        finally:
            process.stdin.close()
            process.wait()
        reader.join(POLL)
        if not finished:
            stall = f"no progress for {self.timeout:g} s (option.model_loading_timeout) while {phase}"
            raise LoadFailed("\n".join([stall, *lines]))
        if process.returncode:
            raise StepFailed("\n".join([f"{phase} failed:", *(lines or [f"exit status {process.returncode}"])]))

    def _watch(self, phase: str, process: subprocess.Popen[bytes]) -> bool:
        size, grown_at = 0, time.monotonic()
        while time.monotonic() - grown_at < self.timeout:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(POLL)
                return True
            if size != (size := bytes_under(self.folder)):
                grown_at = time.monotonic()
                self.report(LoadProgress(phase, size, 0, "bytes"))
        return False


def _listen(output: IO[bytes], phase: str, lines: deque[str]) -> None:
    with output:
        for raw in output:
            line = CREDENTIALS.sub("***@", raw.decode(errors="replace").rstrip())[:LONGEST_LINE]
            if line and not line.startswith("Requirement already satisfied"):
                lines.append(line)
            # The likeliest reason for a stall, which should not have to wait for its end.
            log.log(logging.WARNING if "Retrying" in line else logging.DEBUG, "%s: %s", phase, line)
