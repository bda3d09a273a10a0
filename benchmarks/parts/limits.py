"""How fast the machine reads memory and multiplies."""

import json
import subprocess
import sys

from benchmarks.harness import Run, record
from benchmarks.records import NO_MODEL, Sample
from benchmarks.roofline import LIMITS
from benchmarks.workspace import REPOSITORY, BenchmarkError


def measure(run: Run) -> None:
    command = [sys.executable, "-m", "benchmarks.drivers.machine_limits", str(run.results.machine.cores)]
    probe = subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True)
    if probe.returncode:
        raise BenchmarkError(f"measuring the machine failed with status {probe.returncode}.\n{probe.stderr}")
    number = len(run.results.samples(NO_MODEL, LIMITS)) + 1
    record(run.results, Sample(NO_MODEL, LIMITS, "machine", number, json.loads(probe.stdout)))
