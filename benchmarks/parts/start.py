"""From launching a process to its first token, for the server and for a plain transformers script."""

import subprocess
import sys
import time

from benchmarks.contenders.roster import DEFAULTS, PREPARE
from benchmarks.errors import BenchmarkError
from benchmarks.stage import FIRST_TOKEN, Stage, running_order
from benchmarks.workspace import REPOSITORY, Command, log_tail
from rollserve.client.traffic import LoadRequest

START, SCRIPT = "start", "script"


def measure(stage: Stage) -> None:
    stage.clear()
    (request,) = FIRST_TOKEN.draw(stage.vocabulary, 0)
    for number, name in running_order([DEFAULTS, SCRIPT], stage.run.rounds):
        seconds = (_script if name == SCRIPT else _server)(stage, request)
        stage.record(START, name, number, {"seconds": seconds})


def _server(stage: Stage, request: LoadRequest) -> float:
    server = PREPARE[DEFAULTS](stage.run.workspace, stage.checkpoint)
    launched_at = time.perf_counter()
    server.start()
    try:
        server.wait_until_loaded()
        return server.answer([request], 1)[0].token_times[0] - launched_at
    finally:
        server.stop()


def _script(stage: Stage, request: LoadRequest) -> float:
    command: Command = [
        sys.executable,
        "-m",
        "benchmarks.drivers.plain_script",
        stage.checkpoint.folder,
        request.prompt,
    ]
    log, launched_at = stage.run.workspace.log(SCRIPT), time.perf_counter()
    with (
        log.open("wb") as errors,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors, cwd=REPOSITORY) as script,
    ):
        token = script.stdout and script.stdout.readline()
        seconds = time.perf_counter() - launched_at
    if not token or script.returncode:
        raise BenchmarkError(f"the script exited with status {script.returncode}. {log_tail(log)}")
    return seconds
