"""A contender that is timed over HTTP, on the loopback interface."""

import socket
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from benchmarks.contenders.base import Contender, Description
from benchmarks.workspace import Command
from rollserve.client.endpoint import ClientError, Endpoint
from rollserve.client.load_generator import GREEDY, LoadTarget, generate_load
from rollserve.client.traffic import LoadRequest, Trace

HOST = "127.0.0.1"
MODEL_NAME = "bench"
_LOAD_SECONDS = 600
_REQUEST_SECONDS = 300
_POLL_SECONDS = 0.05


class HttpServer(Contender):
    def __init__(self, command: Callable[[int], Command], ready_path: str, description: Description, log: Path) -> None:
        """`command` is given a port, on which it must serve a model called `MODEL_NAME`."""
        super().__init__(log)
        self._command = command
        self._ready_path = ready_path
        self._description = description

    def start(self) -> int:
        port = _free_port()
        self.endpoint = Endpoint(f"http://{HOST}:{port}")
        return self._launch(self._command(port), {}, piped=False)

    def wait_until_loaded(self) -> Description:
        deadline = time.monotonic() + _LOAD_SECONDS
        while not self._is_ready():
            if self._process.poll() is not None:
                raise self._failure(f"the server exited with status {self._process.returncode} while loading")
            if time.monotonic() > deadline:
                raise self._failure(f"the server was not ready within {_LOAD_SECONDS} s")
            time.sleep(_POLL_SECONDS)
        return self._description

    def target(self, fields: Mapping[str, Any] = GREEDY) -> LoadTarget:
        return LoadTarget(self.endpoint, MODEL_NAME, fields, timeout=_REQUEST_SECONDS)

    def answer(self, requests: Sequence[LoadRequest], clients: int, fields: Mapping[str, Any] = GREEDY) -> list[Trace]:
        traces, failures, _ = generate_load(self.target(fields), requests, clients)
        if failures:
            raise self._failure(str(failures[0]))
        return traces

    def read(self, path: str, document: Mapping[str, Any] | None = None) -> bytes:
        with self.endpoint.open(path, document, _REQUEST_SECONDS) as reply:
            if reply.status != 200:
                raise self.endpoint.refusal(reply.status, reply.read())
            return reply.read()

    def _is_ready(self) -> bool:
        try:
            self.read(self._ready_path)
        except ClientError:
            return False
        return True


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind((HOST, 0))
        return int(probe.getsockname()[1])
