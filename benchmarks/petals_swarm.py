"""`python -m benchmarks.petals_swarm`: SmolLM2 on swarms of two servers, ours against Petals' own, over HTTP.

Every swarm is timed through rollserve's client. The part with a delay takes what the tests between hosts take: network
namespaces, iproute2, nftables, vde-switch and vde-wirefilter.
"""

import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks import prompts
from benchmarks.checkpoint import ModelFolder
from benchmarks.contenders.http_server import answer_all
from benchmarks.harness import check_token_counts, running_order
from benchmarks.machine import cpu_description, usable_cores
from benchmarks.workspace import REPOSITORY, BenchmarkError, Command, log_tail
from rollserve.client.endpoint import Endpoint
from rollserve.client.load_generator import BenchTarget
from rollserve.client.stats import summarize
from rollserve.client.workloads import BenchRequest, Workload

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROLLSERVE = (sys.executable, "-m", "rollserve")
ROUNDS, TOKENS = 3, 32
LOOPBACK_TARGETS = {1: 2.0, 8: 3.0}  # by the number of requests at a time
DELAY_MS, SPECULATION_TARGET = 30, 2.0
WARM_UP = Workload("warm-up", clients=1, requests=1, own_tokens=(TOKENS, TOKENS), new_tokens=(4, 4))
NO_DRAFTS = "option.speculative_length=0\n"
OURS = "ours"
_START_SECONDS = 600


class Process:
    """A rollserve command, until `running` closes."""

    def __init__(
        self, running: ExitStack, log: Path, command: Command, variables: Mapping[str, str], inside: Sequence[str] = ()
    ) -> None:
        self._log, self._began = log, time.perf_counter()
        with log.open("wb") as output:
            environment = {**os.environ, **variables, "HF_HUB_OFFLINE": "1"}
            self._process = subprocess.Popen(
                [*inside, *ROLLSERVE, *command], stdout=output, stderr=output, env=environment
            )
        running.callback(self._process.wait)
        running.callback(self._process.terminate)

    def wait_for(self, pattern: str) -> str:
        """The pattern's group, once the log has it."""
        while not (found := re.search(pattern, self._log.read_text(errors="replace"), re.DOTALL)):
            if self._process.poll() is not None or time.perf_counter() - self._began > _START_SECONDS:
                raise BenchmarkError(f"rollserve did not start. {log_tail(self._log)}")
            time.sleep(0.05)
        return found[1]

    def cpu_seconds(self) -> float:
        root = psutil.Process(self._process.pid)
        return sum(sum(one.cpu_times()[:2]) for one in (root, *root.children(recursive=True)))


class Speed(NamedTuple):
    tokens_per_second: float
    cpu_per_token: float  # seconds, of the client and the servers together

    def __str__(self) -> str:
        return f"{self.tokens_per_second:.1f} tokens/s, {self.cpu_per_token * 1000:.0f} ms of CPU each"


class Served(NamedTuple):
    target: BenchTarget
    processes: Sequence[Process]

    def time(self, requests: Sequence[BenchRequest], clients: int) -> Speed:
        before = sum(process.cpu_seconds() for process in self.processes)
        traces = answer_all(self.target, requests, clients)
        spent = sum(process.cpu_seconds() for process in self.processes) - before
        check_token_counts(requests, traces)
        return Speed(summarize(traces).tokens_per_second, spent / sum(trace.new_tokens for trace in traces))


def _medians(
    served: Mapping[str, Served], requests: Callable[[int], Sequence[BenchRequest]], clients: int
) -> dict[str, Speed]:
    """They take turns, and in each round get the same requests."""
    speeds: dict[str, list[Speed]] = {name: [] for name in served}
    for number, name in running_order(list(served), ROUNDS):
        speeds[name].append(served[name].time(requests(number), clients))
        print(f"{clients} at a time, {name}: {speeds[name][-1]}", file=sys.stderr)
    return {name: Speed(*map(statistics.median, zip(*own, strict=True))) for name, own in speeds.items()}


def _row(what: str, ours: Speed, against: str, theirs: Speed, target: float) -> str:
    ratio = ours.tokens_per_second / theirs.tokens_per_second
    verdict = f"{target:g}x, {'met' if ratio >= target else 'missed'}"
    return f"| {what} | {ours} | {against} | {theirs} | {ratio:.1f}x | {verdict} |"


def _serve(
    running: ExitStack, store: Path, models: Mapping[str, str], inside: Sequence[str] = ()
) -> tuple[Process, str]:
    """`models` has the settings of each. Returns the server and its URL."""
    for name, settings in models.items():
        (store / name).mkdir(parents=True)
        (store / name / "serving.properties").write_text(settings)
    server = Process(running, store.with_suffix(".log"), ["serve", "-s", store, "--port", "0"], {}, inside)
    return server, server.wait_for(r"Ready on (\S+),")


def _settings(swarm: Process) -> str:
    return swarm.wait_for(r"(engine=.*)\nCtrl-C")


def on_loopback(folder: Path, checkpoint: ModelFolder) -> Iterator[str]:
    """No drafts are sent, since a model may well repeat random words. A trial picks the stock swarm for a row."""
    variables: dict[str, dict[str, str]] = {OURS: {}} | {
        f"stock servers in {precision}, {threads} thread{'s' * (threads > 1)} each": {
            "OPTION_DTYPE": dtype,
            "OPTION_THREADS": str(threads),
        }
        for dtype, precision in (("fp32", "float32"), ("bf16", "bfloat16"))
        for threads in sorted({max(1, usable_cores() // 2), usable_cores()})
    }
    vocabulary, served = prompts.load_vocabulary(checkpoint.tokenizer_file), {}
    with ExitStack() as running:
        for index, (name, own) in enumerate(variables.items()):
            print(f"Starting {name}", file=sys.stderr)
            up = ["swarm", "up", MODEL, "--servers", "2", "--port", "0", *(() if name == OURS else ("--stock",))]
            swarm = Process(running, folder / f"swarm{index}.log", up, own)
            server, url = _serve(running, folder / f"client{index}", {"bench": _settings(swarm) + NO_DRAFTS})
            served[name] = Served(BenchTarget(Endpoint(url), "bench"), (swarm, server))
            served[name].time(WARM_UP.draw(vocabulary, 0), 1)
        for clients, target in LOOPBACK_TARGETS.items():
            workload = Workload("swarm", clients, max(2, clients), (TOKENS, TOKENS), (TOKENS, TOKENS))
            requests = partial(workload.draw, vocabulary)
            trials = {name: served[name].time(requests(0), clients) for name in served if name != OURS}
            for name, speed in trials.items():
                print(f"{clients} at a time, a trial of {name}: {speed}", file=sys.stderr)
            best = max(trials, key=trials.__getitem__)
            speeds = _medians({name: served[name] for name in (OURS, best)}, requests, clients)
            what = f"Loopback, {clients} at a time, {TOKENS} tokens in and out"
            yield _row(what, speeds[OURS], best, speeds[best], target)


def with_delay(folder: Path, checkpoint: ModelFolder) -> Iterator[str]:
    """The client and each server have a host of their own."""
    passages = prompts.editing(checkpoint)
    with import_module("tests.support.network").Network(DELAY_MS) as network, ExitStack() as running:
        print("Starting a swarm on three hosts", file=sys.stderr)
        first, second, client = (network.add_host() for _ in range(3))
        variables = {"OPTION_THREADS": str(max(1, usable_cores() // 2))}
        up = ["swarm", "up", MODEL, "--servers", "1", "--blocks", "0:15", "--host", first.address]
        swarm = Process(running, folder / "first.log", up, variables, first.inside)
        settings, peers = _settings(swarm), swarm.wait_for(r"initial_peers=(\S+)")
        join = ["swarm", "join", MODEL, "--peers", peers, "--blocks", "15:30", "--host", second.address]
        joined = Process(running, folder / "second.log", join, variables, second.inside)
        joined.wait_for("(Ctrl-C)")
        models = {"drafts": settings, "plain": settings + NO_DRAFTS}
        server, url = _serve(running, folder / "client", models, client.inside)
        endpoint = Endpoint(client.forward(url))
        served = {name: Served(BenchTarget(endpoint, name), (swarm, joined, server)) for name in models}
        for one in served.values():
            one.time([replace(passages[0], new_tokens=4)], 1)
        speeds = _medians(served, lambda number: [passages[(number - 1) % len(passages)]], 1)
    what = f"{DELAY_MS} ms each way between hosts, editing a passage"
    yield _row(what, speeds["drafts"], "our servers without speculation", speeds["plain"], SPECULATION_TARGET)


PARTS = {"loopback": on_loopback, "delay": with_delay}


def main() -> None:
    if unknown := set(sys.argv[1:]) - PARTS.keys():
        sys.exit(f"{unknown.pop()} is not a part; name any of {', '.join(PARTS)}, or none for all")
    # The swarm's environment and the weights come first, from the usual caches.
    if subprocess.call([*ROLLSERVE, "prepare", REPOSITORY / "examples/petals"], stdout=sys.stderr):
        sys.exit("rollserve prepare failed")
    checkpoint = ModelFolder.fetch(MODEL)
    print(f"{Path(MODEL).name}, with the client and both servers on {usable_cores()} cores of {cpu_description()}.")
    print(f"Each figure is the median of {ROUNDS} rounds.\n")
    print("| Workload | Our servers | Against | Their speed | Ratio | Target |\n|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        try:
            for part in sys.argv[1:] or PARTS:
                print("\n".join(PARTS[part](Path(folder), checkpoint)), flush=True)
        except BenchmarkError as error:
            sys.exit(str(error))


if __name__ == "__main__":
    main()
