"""`python -m benchmarks.quick front-end|start`: two parts of the benchmark, by themselves."""

import json
import os
import statistics
import subprocess
import sys
import time
from http.client import HTTPConnection

import click

from benchmarks.checkpoint import Checkpoint
from benchmarks.contenders import rollserve
from benchmarks.contenders.base import Description
from benchmarks.contenders.http_server import HOST, MODEL_NAME, HttpServer
from benchmarks.memory import process_tree
from benchmarks.rounds import check_token_counts, running_order
from benchmarks.stats import summarize
from benchmarks.traffic import Request
from benchmarks.workspace import REPOSITORY, Workspace

STREAMS, REQUEST = 256, Request(" word" * 8, 8, 512)
WORKSPACE = Workspace(REPOSITORY / ".bench")


@click.group()
def main() -> None:
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(REPOSITORY), os.environ.get("PYTHONPATH")]))


@main.command()
@click.option("--rounds", default=3)
def front_end(rounds: int) -> None:
    model, lines = WORKSPACE.root / "instant" / MODEL_NAME, WORKSPACE.root / "stream.txt"
    model.mkdir(parents=True, exist_ok=True)
    (model / "serving.properties").write_text(
        "option.backend_class=benchmarks.drivers.instant_backend:InstantBackend\n"
        f"option.max_rolling_batch_size={STREAMS}\n"
    )
    serve = [sys.executable, "-m", "rollserve", "serve", "-s", str(model.parent), "--port"]
    bare = [sys.executable, "-m", "benchmarks.drivers.bare_route", str(lines)]
    ours = HttpServer(lambda port: [*serve, str(port)], "/ping", Description("", ""), WORKSPACE.log("rollserve"))
    route = HttpServer(lambda port: [*bare, str(port)], "/ping", Description("", ""), WORKSPACE.log("bare"))
    servers, pids = {"rollserve": ours, "bare": route}, {"rollserve": ours.start()}
    rates: dict[str, list[float]] = {name: [] for name in servers}
    try:
        ours.wait_until_loaded()
        fields = {"prompt": REQUEST.prompt, "max_tokens": REQUEST.new_tokens, "temperature": 0, "stream": True}
        connection = HTTPConnection(HOST, ours._port)
        connection.request("POST", "/v1/completions", json.dumps(fields | {"stream_options": {"include_usage": True}}))
        lines.write_bytes(connection.getresponse().read())
        pids["bare"] = route.start()
        route.wait_until_loaded()
        for _, name in running_order(list(servers), rounds):
            family = process_tree(pids[name])
            before = [sum(process.cpu_times()[:2]) for process in family]
            traces = servers[name].answer([REQUEST] * STREAMS, STREAMS)
            check_token_counts([REQUEST] * STREAMS, traces)
            tokens = STREAMS * REQUEST.new_tokens
            spent = [(sum(p.cpu_times()[:2]) - was) / tokens * 1e6 for p, was in zip(family, before, strict=True)]
            reads = sum(len(set(trace.token_times)) for trace in traces)
            rates[name].append(summarize(traces).tokens_per_second)
            cpu = ", ".join(f"{each:.1f}" for each in spent)
            print(f"{name:10}{rates[name][-1]:8.0f} tokens/s; {tokens / reads:.1f} lines a read; CPU us a token: {cpu}")
    finally:
        for name in pids:
            servers[name].stop()
    print(f"ratio {statistics.median(rates['rollserve']) / statistics.median(rates['bare']):.2f}")


@main.command()
@click.option("--rounds", default=3)
@click.option("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
def start(rounds: int, model: str) -> None:
    checkpoint = Checkpoint.fetch(model)
    seconds: dict[str, list[float]] = {"rollserve": [], "script": []}
    for _, name in running_order(list(seconds), rounds):
        began = time.perf_counter()
        if name == "script":
            command = [sys.executable, "-m", "benchmarks.drivers.plain_script", str(checkpoint.folder), REQUEST.prompt]
            with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as script:
                assert script.stdout and script.stdout.readline()  # noqa: PT018
                seconds[name].append(time.perf_counter() - began)
        else:
            server = rollserve.prepare(WORKSPACE, checkpoint, ())
            server.start()
            try:
                server.wait_until_loaded()
                seconds[name].append(server.answer([Request(REQUEST.prompt, 8, 1)], 1)[0].token_times[0] - began)
            finally:
                server.stop()
        print(f"{name:10}{seconds[name][-1]:6.2f} s")
    print(f"ratio {statistics.median(seconds['rollserve']) / statistics.median(seconds['script']):.2f}")


if __name__ == "__main__":
    main()
