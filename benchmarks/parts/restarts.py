"""A model that has been loaded before: launching, waking, replacing a worker, adding one, and a prompt seen earlier."""

import json
import os
import signal
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks import machine
from benchmarks.contenders import conversions, rollserve
from benchmarks.contenders.environment import PeerEnvironment
from benchmarks.contenders.four_bit import Q4_0
from benchmarks.contenders.http_server import MODEL_NAME
from benchmarks.contenders.processes import process_tree
from benchmarks.harness import FIRST_TOKEN, Harness
from benchmarks.parts.start import plain_script, time_to_first_line
from benchmarks.workspace import BenchmarkError, Command
from rollserve.client.workloads import BenchRequest, Workload

PART = "restarts"
PRECISIONS = SIXTEEN_BITS, _ = "16 bits", Q4_0
LAUNCH, WAKE, REPLACE, SECOND_WORKER, SEEN_PROMPT = "launch", "wake", "replace", "second worker", "seen prompt"
LONG_PROMPT = Workload("long prompt", clients=1, requests=1, own_tokens=(2000, 2000), new_tokens=(1, 1))
BRIEF = Workload("brief", clients=8, requests=8, own_tokens=(8, 8), new_tokens=(4, 4))
CACHE_TOKENS = BRIEF.requests * 16  # the most that it uses
_WAIT_SECONDS, _QUIET_SECONDS = 120, 1.5


def _wait_until(condition: Callable[[], object], what: str) -> None:
    deadline = time.monotonic() + _WAIT_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            raise BenchmarkError(f"{what} did not come within {_WAIT_SECONDS} s")
        time.sleep(0.05)


class _Measurement:
    def __init__(self, harness: Harness, precision: str, caches: Path) -> None:
        self._harness, self._precision, self._caches = harness, precision, caches
        workspace, checkpoint = harness.run.workspace, harness.checkpoint
        self._gguf = conversions.gguf_file("f16" if precision == SIXTEEN_BITS else precision, workspace, checkpoint)
        self._model = checkpoint.folder if precision == SIXTEEN_BITS else self._gguf
        (self._request,) = FIRST_TOKEN.draw(harness.vocabulary, 0)

    @contextmanager
    def _server(self, *options: str) -> Iterator[rollserve.Rollserve]:
        server = rollserve.serving(self._model, PART, options, self._harness.run.workspace)
        server.variables = {
            f"SERVING_{kind.upper()}_CACHE_DIR": str(self._caches / kind) for kind in ("packed", "prefix")
        }
        server.start()
        try:
            server.wait_until_answering()
            yield server
        finally:
            server.stop()

    @staticmethod
    def _first_token(server: rollserve.Rollserve, request: BenchRequest, since: float | None = None) -> float:
        (trace,) = server.answer([request], 1)
        return trace.token_times[0] - (since or trace.sent_at)

    @staticmethod
    def _workers(server: rollserve.Rollserve) -> list[int]:
        (group,) = json.loads(server.read(f"/models/{MODEL_NAME}"))[0]["models"][0]["workerGroups"]
        return [worker["pid"] for worker in group["workers"]]

    @staticmethod
    def _settle(server: rollserve.Rollserve) -> None:
        """Until the spare process has done its imports, and prefixes are written."""

        def is_quiet() -> bool:
            processes = process_tree(server.pid)
            before = sum(sum(process.cpu_times()[:2]) for process in processes)
            time.sleep(_QUIET_SECONDS)
            after = process_tree(server.pid)
            return after == processes and sum(sum(process.cpu_times()[:2]) for process in after) - before < 0.1

        _wait_until(is_quiet, "an idle server")

    def _record(self, task: str, number: int, ours: float, other: float) -> None:
        self._harness.record(f"{PART} {task}", self._precision, number, {"ours": ours, "other": other})

    def _llama_cpp(self) -> float:
        peers = PeerEnvironment.prepare(self._harness.run.workspace)
        driver: Command = [peers.python, "-m", "benchmarks.drivers.llama_cpp.first_token", self._gguf]
        arguments = [self._request.prompt, str(machine.usable_cores())]
        return time_to_first_line([*driver, *arguments], self._harness.run.workspace.log("llama-cpp"), peers.variables)

    def warm_up(self) -> None:
        """Fills the packed cache, and brings every contender's files into the page cache."""
        with self._server() as server:
            self._first_token(server, self._request)
        os.sync()
        self._llama_cpp()
        plain_script(self._harness, self._request)

    def round(self, number: int) -> None:
        script, peer = plain_script(self._harness, self._request), self._llama_cpp()
        (long_prompt,), launched_at = LONG_PROMPT.draw(self._harness.vocabulary, number), time.perf_counter()
        with self._server() as server:
            self._record(LAUNCH, number, self._first_token(server, self._request, launched_at), script)
            self._settle(server)
            (worker,), killed_at = self._workers(server), time.perf_counter()
            os.kill(worker, signal.SIGKILL)
            self._record(REPLACE, number, self._first_token(server, self._request, killed_at), peer)
            self._settle(server)
            when_new = self._first_token(server, long_prompt)
            self._settle(server)
        with self._server("minWorkers=0") as server:
            self._settle(server)
            self._record(WAKE, number, self._first_token(server, self._request), peer)
            self._settle(server)
            self._record(SEEN_PROMPT, number, self._first_token(server, long_prompt), when_new)

    def second_worker(self) -> None:
        sizes = []
        for count in (1, 2):
            with self._server(f"minWorkers={count}", f"maxWorkers={count}") as server:
                server.wait_until_loaded()
                server.answer(BRIEF.draw(self._harness.vocabulary, 0), BRIEF.clients)
                self._settle(server)
                sizes.append(sum(process.memory_full_info().pss for process in process_tree(server.pid)))
        cache = CACHE_TOKENS * self._harness.checkpoint.shape.cache_bytes_per_token
        self._record(SECOND_WORKER, 1, sizes[1] - sizes[0], cache)


def measure(harness: Harness) -> None:
    harness.stop_all()
    for precision in PRECISIONS:
        with tempfile.TemporaryDirectory(dir=harness.run.workspace.root) as caches:
            measurement = _Measurement(harness, precision, Path(caches))
            measurement.warm_up()
            for number in range(1, harness.run.rounds + 1):
                measurement.round(number)
            measurement.second_worker()
