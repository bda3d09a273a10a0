"""The driver's end of the pipe to `contenders.library`: one JSON line when loaded, then one for each job."""

import json
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Protocol

from rollserve.client.stats import Trace
from rollserve.client.workloads import BenchRequest


class Driver(Protocol):
    version: str
    settings: str

    def answer(self, requests: Sequence[BenchRequest], clients: int) -> list[Trace]: ...


def serve(load: Callable[[], Driver]) -> None:
    with os.fdopen(os.dup(sys.stdout.fileno()), "w") as replies:
        # Whatever a library prints, from Python or from C++, goes to the log and not into the replies.
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
        driver = load()
        print(json.dumps({"version": driver.version, "settings": driver.settings}), file=replies, flush=True)
        for job in map(json.loads, sys.stdin):
            traces = driver.answer([BenchRequest(**request) for request in job["requests"]], job["clients"])
            print(json.dumps([asdict(trace) for trace in traces]), file=replies, flush=True)
