"""A contender that is a library: a driver from `benchmarks.drivers` calls it and keeps the time, with no HTTP."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import IO, Any, cast

from benchmarks.contenders.base import Description, LaunchedContender
from benchmarks.workspace import Command
from rollserve.client.stats import Trace
from rollserve.client.workloads import BenchRequest


class Library(LaunchedContender):
    def __init__(self, command: Command, variables: Mapping[str, str], log: Path) -> None:
        super().__init__(log)
        self._command = command
        self._variables = variables

    def start(self) -> None:
        self._launch(self._command, self._variables, piped=True)

    def wait_until_loaded(self) -> Description:
        return Description(**self._receive())

    def answer(self, requests: Sequence[BenchRequest], clients: int) -> list[Trace]:
        job = {"requests": [asdict(request) for request in requests], "clients": clients}
        pipe = cast(IO[bytes], self._process.stdin)
        # A dead driver is reported by the read that follows, with its log.
        with suppress(BrokenPipeError):
            pipe.write(json.dumps(job).encode() + b"\n")
            pipe.flush()
        return [Trace(**trace) for trace in self._receive()]

    def _receive(self) -> Any:
        line = cast(IO[bytes], self._process.stdout).readline()
        if not line:
            raise self._failure(f"the driver exited with status {self._process.wait()}")
        return json.loads(line)
