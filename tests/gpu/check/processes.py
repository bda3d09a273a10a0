"""Runs one Python module in the working tree, offline, and ends it when the time is up."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import time
from typing import NamedTuple

from tests.gpu.check.machine import REPOSITORY

OUT_OF_TIME = "the time was up"
OFFLINE = dict.fromkeys(("HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY"), "1")
OUR_MODULES = ("rollserve", "rollserve_engine", "djl_python", "tests", "benchmarks")
LINES = 40
_running = set()


class Ending(NamedTuple):
    status: int | None  # None if the time was up
    tail: str = ""


def lacking_package(text):
    """If that is what this failure comes from, in words."""
    found = re.search(r"No module named '?([\w.]+)", text)
    return f"needs the module {found[1]}" if found and found[1].partition(".")[0] not in OUR_MODULES else None


def run_module(arguments, log, deadline, variables=None):
    if time.monotonic() >= deadline:
        return Ending(None)
    roots = [REPOSITORY, REPOSITORY / "serving", REPOSITORY / "engines", os.environ.get("PYTHONPATH")]
    variables = (
        os.environ | OFFLINE | {"PYTHONPATH": os.pathsep.join(map(str, filter(None, roots)))} | (variables or {})
    )
    with log.open("wb") as output:
        streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
        command = [sys.executable, "-m", *map(str, arguments)]
        process = subprocess.Popen(command, cwd=REPOSITORY, env=variables, start_new_session=True, **streams)
    _running.add(process)
    try:
        status = process.wait(deadline - time.monotonic())
    except subprocess.TimeoutExpired:
        status = None
    finally:
        _end(process)
    return Ending(status, "\n".join(log.read_text(errors="replace").splitlines()[-LINES:]))


def _end(process):
    """With the servers that it has started. The interrupt lets it remove its files."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGINT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(5)
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
    _running.discard(process)


def end_all():
    for process in list(_running):
        _end(process)
