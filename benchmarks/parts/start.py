"""From launching a process to its first token, for the server and for a plain transformers script."""

import subprocess
import sys
import time
from collections.abc import Mapping
from pathlib import Path

from benchmarks.contenders.registry import DEFAULTS, PREPARE
from benchmarks.harness import FIRST_TOKEN, Harness, running_order
from benchmarks.workspace import REPOSITORY, BenchmarkError, Command, child_environment, log_tail
from rollserve.client.workloads import BenchRequest

START, SCRIPT = "start", "script"


def measure(harness: Harness) -> None:
    harness.stop_all()
    (request,) = FIRST_TOKEN.draw(harness.vocabulary, 0)
    for number, name in running_order([DEFAULTS, SCRIPT], harness.run.rounds):
        seconds = (plain_script if name == SCRIPT else _server)(harness, request)
        harness.record(START, name, number, {"seconds": seconds})


def _server(harness: Harness, request: BenchRequest) -> float:
    server = PREPARE[DEFAULTS](harness.run.workspace, harness.checkpoint)
    launched_at = time.perf_counter()
    server.start()
    try:
        server.wait_until_loaded()
        return server.answer([request], 1)[0].token_times[0] - launched_at
    finally:
        server.stop()


def plain_script(harness: Harness, request: BenchRequest) -> float:
    driver = [sys.executable, "-m", "benchmarks.drivers.plain_script"]
    return time_to_first_line([*driver, harness.checkpoint.folder, request.prompt], harness.run.workspace.log(SCRIPT))


def time_to_first_line(command: Command, log: Path, variables: Mapping[str, str] | None = None) -> float:
    environment, launched_at = child_environment(variables or {}), time.perf_counter()
    with (
        log.open("wb") as errors,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors, cwd=REPOSITORY, env=environment) as script,
    ):
        token = script.stdout and script.stdout.readline()
        seconds = time.perf_counter() - launched_at
    if not token or script.returncode:
        raise BenchmarkError(f"the script exited with status {script.returncode}. {log_tail(log)}")
    return seconds
