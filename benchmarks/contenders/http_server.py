"""Contenders that are timed over HTTP: a server that the benchmark launches, and one that is already running."""

import os
import socket
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from benchmarks.checkpoint import ModelFolder
from benchmarks.contenders.base import Contender, Description, LaunchedContender
from benchmarks.workspace import BenchmarkError, Command
from rollserve.client.endpoint import Endpoint
from rollserve.client.http import ClientError
from rollserve.client.load_generator import GREEDY, BenchTarget, generate_load
from rollserve.client.stats import Trace
from rollserve.client.workloads import BenchRequest

HOST = "127.0.0.1"
MODEL_NAME = "bench"
LOAD_SECONDS = 600
_REQUEST_SECONDS = 300
_POLL_SECONDS = 0.05


class HttpServer(LaunchedContender):
    def __init__(self, command: Callable[[int], Command], ready_path: str, description: Description, log: Path) -> None:
        """`command` is given a port, on which it must serve a model called `MODEL_NAME`."""
        super().__init__(log)
        self._command = command
        self._ready_path = ready_path
        self._description = description
        self.variables: Mapping[str, str] = {}

    def start(self) -> None:
        port = _free_port()
        self.endpoint = Endpoint(f"http://{HOST}:{port}")
        self._launch(self._command(port), self.variables, piped=False)

    def wait_until_loaded(self, seconds: float = LOAD_SECONDS) -> Description:
        self.wait_until_answering(self._ready_path, seconds)
        return self._description

    def wait_until_answering(self, path: str = "/v1/models", seconds: float = LOAD_SECONDS) -> None:
        deadline = time.monotonic() + seconds
        while not self._answers(path):
            if self._process.poll() is not None:
                raise self._failure(f"the server exited with status {self._process.returncode} while loading")
            if time.monotonic() > deadline:
                raise self._failure(f"the server was not ready within {seconds} s")
            time.sleep(_POLL_SECONDS)

    def target(self, fields: Mapping[str, Any] = GREEDY) -> BenchTarget:
        return BenchTarget(self.endpoint, MODEL_NAME, fields, timeout=_REQUEST_SECONDS)

    def answer(self, requests: Sequence[BenchRequest], clients: int, fields: Mapping[str, Any] = GREEDY) -> list[Trace]:
        try:
            return answer_all(self.target(fields), requests, clients)
        except BenchmarkError as error:
            raise self._failure(str(error)) from error

    def read(self, path: str, document: Mapping[str, Any] | None = None) -> bytes:
        return self.endpoint.read(path, document, _REQUEST_SECONDS)

    def _answers(self, path: str) -> bool:
        try:
            self.read(path)
        except ClientError:
            return False
        return True


class RunningServer(Contender):
    """An OpenAI-compatible server that the user names. The benchmark neither starts nor stops it."""

    def __init__(self, url: str, checkpoint: ModelFolder, *, any_name: bool) -> None:
        """Its model must have the checkpoint's name, unless `any_name` is set and it has only one."""
        try:
            endpoint = Endpoint(url, os.environ.get("ROLLSERVE_API_KEY"))
            served = endpoint.models()
        except (ClientError, KeyError, TypeError) as error:
            raise BenchmarkError(f"cannot list the server's models: {error}") from error
        names = [name for name in served if Path(name).name.lower() == checkpoint.short_name.lower()]
        if not names and not (any_name and len(served) == 1):
            raise BenchmarkError(f"the server has no model named {checkpoint.short_name}, only {served}")
        self._target = BenchTarget(endpoint, (names or served)[0], timeout=_REQUEST_SECONDS)

    def start(self) -> None:
        pass

    def wait_until_loaded(self) -> Description:
        return Description("unknown", "over HTTP; as its user started it")

    def answer(self, requests: Sequence[BenchRequest], clients: int) -> list[Trace]:
        return answer_all(self._target, requests, clients)

    def stop(self) -> None:
        pass


def answer_all(target: BenchTarget, requests: Sequence[BenchRequest], clients: int) -> list[Trace]:
    traces, failures, _ = generate_load(target, requests, clients)
    if failures:
        raise BenchmarkError(str(failures[0]))
    return traces


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind((HOST, 0))
        return int(probe.getsockname()[1])
