"""What the rounds need of a contender: a process that loads a model, answers requests and stops."""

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
from benchmarks.traffic import Request, Trace
from benchmarks.workspace import REPOSITORY, Command, log_tail

_STOP_SECONDS = 30


@dataclass(frozen=True)
class Description:
    version: str
    settings: str


class Contender(ABC):
    """May be started again after it has been stopped."""

    _process: "subprocess.Popen[bytes]"

    def __init__(self, log: Path) -> None:
        self._log = log

    @abstractmethod
    def start(self) -> int:
        """Launch the process and return its id at once, so that the load can be watched."""

    @abstractmethod
    def wait_until_loaded(self) -> Description: ...

    @abstractmethod
    def answer(self, requests: Sequence[Request], clients: int) -> list[Trace]: ...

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
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE if piped else subprocess.DEVNULL,
                stdout=subprocess.PIPE if piped else log,
                stderr=log,
                cwd=REPOSITORY,
                env={**os.environ, **variables},
            )
        return self._process.pid

    def _failure(self, what: str) -> BenchmarkError:
        return BenchmarkError(f"{what}. {log_tail(self._log)}")
