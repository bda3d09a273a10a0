"""A contender that is timed over HTTP, on the loopback interface."""

import socket
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from http.client import HTTPConnection, HTTPException
from pathlib import Path

from benchmarks.contenders.base import Contender, Description
from benchmarks.errors import BenchmarkError
from benchmarks.load_generator import generate_load
from benchmarks.traffic import Request, Trace
from benchmarks.workspace import Command

HOST = "127.0.0.1"
MODEL_NAME = "bench"
_LOAD_SECONDS = 600
_POLL_SECONDS = 0.05


class HttpServer(Contender):
    def __init__(self, command: Callable[[int], Command], ready_path: str, description: Description, log: Path) -> None:
        """`command` is given a port, on which it must serve a model called `MODEL_NAME`."""
        super().__init__(log)
        self._command = command
        self._ready_path = ready_path
        self._description = description
        self._port = 0

    def start(self) -> int:
        self._port = _free_port()
        return self._launch(self._command(self._port), {}, piped=False)

    def wait_until_loaded(self) -> Description:
        deadline = time.monotonic() + _LOAD_SECONDS
        while not self._is_ready():
            if self._process.poll() is not None:
                raise self._failure(f"the server exited with status {self._process.returncode} while loading")
            if time.monotonic() > deadline:
                raise self._failure(f"the server was not ready within {_LOAD_SECONDS} s")
            time.sleep(_POLL_SECONDS)
        return self._description

    def answer(self, requests: Sequence[Request], clients: int) -> list[Trace]:
        try:
            return generate_load(f"http://{HOST}:{self._port}", MODEL_NAME, requests, clients)
        except BenchmarkError as error:
            raise self._failure(str(error)) from error

    def _is_ready(self) -> bool:
        try:
            with closing(HTTPConnection(HOST, self._port, timeout=5)) as connection:
                connection.request("GET", self._ready_path)
                return connection.getresponse().status == 200
        except (OSError, HTTPException):
            return False


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind((HOST, 0))
        return int(probe.getsockname()[1])
