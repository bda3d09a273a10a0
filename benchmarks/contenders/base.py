"""What a benchmark needs of a contender: a process that loads a model, answers requests and stops."""

import os
import subprocess
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from benchmarks.errors import BenchmarkError
from benchmarks.memory import process_tree
from benchmarks.workspace import REPOSITORY, Command, log_tail
from rollserve.client.traffic import LoadRequest, Trace

_STOP_SECONDS = 30


@dataclass(frozen=True)
class Description:
    version: str
    settings: str
    backend: str = ""


class Contender(ABC):
    """May be started again after it has been stopped."""

    _process: "subprocess.Popen[bytes]"

    def __init__(self, log: Path) -> None:
        self.log = log

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def cpu_seconds(self) -> float:
        """Used so far, by the processes that are alive."""
        total = 0.0
        for process in process_tree(self.pid):
            with suppress(psutil.NoSuchProcess):
                total += sum(process.cpu_times()[:2])
        return total

    @abstractmethod
    def start(self) -> int:
        """Launch the process and return its id at once, so that the load can be watched."""

    @abstractmethod
    def wait_until_loaded(self) -> Description: ...

    @abstractmethod
    def answer(self, requests: Sequence[LoadRequest], clients: int) -> list[Trace]: ...

    def stop(self) -> None:
        """Leave nothing behind that could take CPU time from the next contender."""
        family = process_tree(self._process.pid)
        self._process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self._process.communicate(timeout=_STOP_SECONDS)
        for survivor in family:
            with suppress(psutil.NoSuchProcess):
                survivor.kill()
        self._process.wait()

    def _launch(self, command: Command, variables: Mapping[str, str], *, piped: bool) -> int:
        # The drivers import from both, and the peers' environment has neither installed.
        roots = [str(REPOSITORY), str(REPOSITORY / "serving"), os.environ.get("PYTHONPATH")]
        with self.log.open("wb") as log:
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE if piped else subprocess.DEVNULL,
                stdout=subprocess.PIPE if piped else log,
                stderr=log,
                cwd=REPOSITORY,
                env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, roots)), **variables},
            )
        return self._process.pid

    def _failure(self, what: str) -> BenchmarkError:
        return BenchmarkError(f"{what}. {log_tail(self.log)}")
