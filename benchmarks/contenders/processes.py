"""The CPU time and the resident memory of a process and its descendants.

On Linux each sample of memory adds up the kernel's high-water marks, so a peak between samples still counts. The
sum errs upwards: the processes may have peaked at different moments, and pages that they share count once for each.
"""

import re
import threading
from contextlib import suppress
from pathlib import Path
from typing import Self

import psutil

_HIGH_WATER_MARK = re.compile(r"^VmHWM:\s+(\d+) kB", re.MULTILINE)


class PeakMemory:
    """Watches the tree under `pid` for the length of a `with` block, and leaves the result in `bytes`."""

    def __init__(self, pid: int | None, interval: float) -> None:
        self.bytes = 0
        self._pid = pid
        self._interval = interval
        self._finished = threading.Event()
        self._sampler = threading.Thread(target=self._watch, daemon=True)

    def __enter__(self) -> Self:
        self._sampler.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._finished.set()
        self._sampler.join()
        self._sample()

    def _watch(self) -> None:
        while not self._finished.wait(self._interval):
            self._sample()

    def _sample(self) -> None:
        self.bytes = max(self.bytes, sum(_peak_bytes(process) for process in process_tree(self._pid)))


def reset_peaks(pid: int | None) -> None:
    """Lower the tree's high-water marks to its present size. Where that is refused, earlier peaks go on counting."""
    for process in process_tree(pid):
        with suppress(OSError):
            Path(f"/proc/{process.pid}/clear_refs").write_text("5")


def resident_bytes(pid: int | None) -> int:
    return sum(process.memory_info().rss for process in process_tree(pid))


def cpu_seconds(pid: int | None) -> float:
    """Used so far, by the processes that are alive."""
    total = 0.0
    for process in process_tree(pid):
        with suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[:2])
    return total


def process_tree(pid: int | None) -> list[psutil.Process]:
    if pid is None:
        return []
    try:
        root = psutil.Process(pid)
        return [root, *root.children(recursive=True)]
    except psutil.NoSuchProcess:
        return []


def _peak_bytes(process: psutil.Process) -> int:
    with suppress(OSError):
        if mark := _HIGH_WATER_MARK.search(Path(f"/proc/{process.pid}/status").read_text()):
            return int(mark[1]) * 1024
    try:
        return process.memory_info().rss
    except psutil.NoSuchProcess:
        return 0
