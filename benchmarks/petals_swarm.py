"""`python -m benchmarks.petals_swarm`: start-up times and tokens/s of SmolLM2 on a two-server swarm on loopback."""

import contextlib
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from benchmarks.checkpoint import ModelFolder
from benchmarks.contenders.http_server import answer_all
from benchmarks.machine import cpu_description, usable_cores
from benchmarks.prompts import load_vocabulary
from benchmarks.workspace import REPOSITORY, BenchmarkError, Command, log_tail
from rollserve.client.endpoint import Endpoint
from rollserve.client.load_generator import BenchTarget
from rollserve.client.stats import summarize
from rollserve.client.workloads import Workload

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROLLSERVE = (sys.executable, "-m", "rollserve")
WORKLOADS = [Workload("swarm", clients, clients, own_tokens=(32, 32), new_tokens=(32, 32)) for clients in (1, 4)]
WARM_UP = Workload("warm-up", clients=1, requests=1, own_tokens=(32, 32), new_tokens=(4, 4))
ROUNDS = 3
_START_SECONDS = 600


class _Started(NamedTuple):
    seconds: float
    announcement: re.Match[str]


@contextlib.contextmanager
def _running(command: Command, ready: str, log: Path, variables: Mapping[str, str]) -> Iterator[_Started]:
    began = time.perf_counter()
    with log.open("wb") as output:
        process = subprocess.Popen(
            [*ROLLSERVE, *command], stdout=output, stderr=output, env={**os.environ, **variables}
        )
    try:
        while not (announcement := re.search(ready, log.read_text(errors="replace"), re.DOTALL)):
            if process.poll() is not None or time.perf_counter() - began > _START_SECONDS:
                raise BenchmarkError(f"rollserve {command[0]} did not start. {log_tail(log)}")
            time.sleep(0.05)
        yield _Started(time.perf_counter() - began, announcement)
    finally:
        process.terminate()
        process.wait()


def _speeds(url: str) -> Iterator[tuple[str, str]]:
    vocabulary, target = load_vocabulary(ModelFolder.fetch(MODEL).tokenizer_file), BenchTarget(Endpoint(url), "bench")

    def run(workload: Workload, seed: int) -> tuple[float, float]:
        traces = answer_all(target, workload.draw(vocabulary, seed), workload.clients)
        waits = (trace.token_times[0] - trace.sent_at for trace in traces)
        return summarize(traces).tokens_per_second, statistics.median(waits)

    run(WARM_UP, 0)
    for workload in WORKLOADS:
        rate, wait = map(statistics.median, zip(*(run(workload, seed) for seed in range(ROUNDS)), strict=True))
        figures = f"{rate:.1f} tokens/s in all; first token after {wait:.2f} s"
        yield f"{workload.clients} at a time, 32 tokens in and 32 out", figures


def measure(folder: Path) -> Iterator[tuple[str, str]]:
    # The swarm's environment and the weights come first, from the usual caches, and are not timed.
    if subprocess.call([*ROLLSERVE, "prepare", REPOSITORY / "examples/petals"], stdout=sys.stderr):
        raise BenchmarkError("rollserve prepare failed")
    up = ["swarm", "up", MODEL, "--servers", "2", "--port", "0"]
    with _running(up, r"(engine=.*)\nCtrl-C", folder / "swarm.log", {}) as swarm:
        yield "`rollserve swarm up`, with the environment built", f"{swarm.seconds:.0f} s"
        (folder / "bench").mkdir()
        (folder / "bench/serving.properties").write_text(swarm.announcement[1])
        serve: Command = ["serve", "-s", folder / "bench", "--port", "0"]
        empty = {"DJL_VENV_DIR": str(folder / "environments"), "PIP_NO_CACHE_DIR": "1"}
        with _running(serve, r"Ready on (\S+),", folder / "first.log", empty) as server:
            yield "First `rollserve serve`, which builds the environment", f"{server.seconds:.0f} s"
        with _running(serve, r"Ready on (\S+),", folder / "second.log", empty) as server:
            yield "Second `rollserve serve`", f"{server.seconds:.0f} s"
            yield from _speeds(server.announcement[1])


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        try:
            rows = list(measure(Path(folder)))
        except BenchmarkError as error:
            sys.exit(str(error))
    print(f"{Path(MODEL).name} in float32, with the client and both servers on {usable_cores()} cores")
    print(f"of {cpu_description()}. Speeds are the median of {ROUNDS} rounds.\n\n| What | Measured |\n|---|---|")
    for name, figure in rows:
        print(f"| {name} | {figure} |")


if __name__ == "__main__":
    main()
