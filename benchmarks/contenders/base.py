"""What a benchmark needs of a contender: to load a model, answer requests and stop."""

import subprocess
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from benchmarks.contenders.processes import process_tree
from benchmarks.workspace import REPOSITORY, BenchmarkError, Command, child_environment, log_tail
from rollserve.client.stats import Trace
from rollserve.client.workloads import BenchRequest

_STOP_SECONDS = 30


@dataclass(frozen=True)
class Description:
    version: str
    settings: str
    backend: str = ""


class Contender(ABC):
    pid: int | None = None
    """Of its first process. None for a server that the benchmark did not start."""

    @abstractmethod
    def start(self) -> None:
        """Returns at once, so that the load can be watched."""

    @abstractmethod
    def wait_until_loaded(self) -> Description: ...

    @abstractmethod
    def answer(self, requests: Sequence[BenchRequest], clients: int) -> list[Trace]: ...

    @abstractmethod
    def stop(self) -> None: ...


class LaunchedContender(Contender):
    """Runs as a child process, whose output goes to `log`."""

    _process: "subprocess.Popen[bytes]"

    def __init__(self, log: Path) -> None:
        self.log = log

    def stop(self) -> None:
        """Leave nothing behind that could take CPU time from the next contender."""
        processes = process_tree(self._process.pid)
        self._process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self._process.communicate(timeout=_STOP_SECONDS)
        for survivor in processes:
            with suppress(psutil.NoSuchProcess):
                survivor.kill()
        self._process.wait()

    def _launch(self, command: Command, variables: Mapping[str, str], *, piped: bool) -> None:
        with self.log.open("wb") as log:
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE if piped else subprocess.DEVNULL,
                stdout=subprocess.PIPE if piped else log,
                stderr=log,
                cwd=REPOSITORY,
                env=child_environment(variables),
            )
        self.pid = self._process.pid

    def _failure(self, what: str) -> BenchmarkError:
        return BenchmarkError(f"{what}. {log_tail(self.log)}")
