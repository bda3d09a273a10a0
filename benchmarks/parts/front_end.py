"""The front end over a back end that costs nothing, against a bare route that streams the same lines."""

import sys
from contextlib import ExitStack

from benchmarks.contenders.base import Description
from benchmarks.contenders.http_server import HttpServer
from benchmarks.contenders.processes import cpu_seconds, process_tree
from benchmarks.contenders.registry import OURS
from benchmarks.contenders.rollserve import Rollserve
from benchmarks.harness import Run, check_token_counts, record, running_order
from benchmarks.records import NO_MODEL, Sample
from benchmarks.workspace import Command
from rollserve.client.stats import summarize
from rollserve.client.workloads import BenchRequest

FRONT_END, BARE = "front end", "bare route"
STREAMS = 256
_REQUEST = BenchRequest(" word" * 8, prompt_tokens=8, new_tokens=512)
_PROPERTIES = [
    "option.backend_class=benchmarks.drivers.instant_backend:InstantBackend",
    f"option.max_rolling_batch_size={STREAMS}",
]


def measure(run: Run) -> None:
    ours, lines = Rollserve("rollserve-instant", _PROPERTIES, "", run.workspace), run.workspace.log("stream")

    def bare_route(port: int) -> Command:
        return [sys.executable, "-m", "benchmarks.drivers.bare_route", lines, str(port)]

    servers = {OURS: ours, BARE: HttpServer(bare_route, "/ping", Description("", ""), run.workspace.log("bare-route"))}
    with ExitStack() as running:
        for server in servers.values():
            server.start()
            running.callback(server.stop)
            server.wait_until_loaded()
            if server is ours:
                lines.write_bytes(ours.read(ours.target().path, ours.target().document(_REQUEST)))
            server.answer([_REQUEST] * 8, 8)
        for number, name in running_order(list(servers), run.rounds):
            record(run.results, Sample(NO_MODEL, FRONT_END, name, number, _time(servers[name])))


def _time(server: HttpServer) -> dict[str, float]:
    requests, tokens, front = [_REQUEST] * STREAMS, STREAMS * _REQUEST.new_tokens, process_tree(server.pid)[0]
    front_before, all_before = sum(front.cpu_times()[:2]), cpu_seconds(server.pid)
    check_token_counts(requests, traces := server.answer(requests, STREAMS))
    front_seconds = sum(front.cpu_times()[:2]) - front_before
    return {
        "tokens_per_second": summarize(traces).tokens_per_second,
        # More than one means that the server or the client fell behind, and caught up with several lines at once.
        "lines_a_read": tokens / sum(len(set(trace.token_times)) for trace in traces),
        "front_cpu_a_token": front_seconds / tokens,
        "worker_cpu_a_token": max(cpu_seconds(server.pid) - all_before - front_seconds, 0) / tokens,
    }
