"""Two tensor-parallel ranks against one process, on the same cores."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.checkpoint import ModelFolder
from benchmarks.contenders import conversions, rollserve
from benchmarks.contenders.four_bit import Q4_0
from benchmarks.contenders.processes import process_tree
from benchmarks.harness import Harness, running_order
from benchmarks.parts.speed import WARM_UP
from benchmarks.workspace import BenchmarkError, Workspace
from rollserve.client.workloads import WORKLOADS
from rollserve_engine.runners.packed_cache.stored_runner import TENSORS

PART = "ranks"
PRECISIONS = SIXTEEN_BITS, _ = "16 bits", Q4_0
TIMED = ("single", "mixed")
WEIGHTS = "weights"
ONE_PROCESS, TWO_RANKS = "one process", "two ranks"
_OPTIONS = {ONE_PROCESS: [], TWO_RANKS: ["engine=DeepSpeed", "option.tensor_parallel_degree=2"]}


def task_name(measure: str) -> str:
    return f"{PART} {measure}"


def contender_name(kind: str, precision: str) -> str:
    return f"{kind}, {precision}"


def _prepare(kind: str, precision: str, cache: str, workspace: Workspace, model: ModelFolder) -> rollserve.Rollserve:
    path = model.folder if precision == SIXTEEN_BITS else conversions.gguf_file(precision, workspace, model)
    name = f"{PART}-{kind.replace(' ', '-')}"
    server = rollserve.serving(path, name, [rollserve.NO_SPECULATION, *_OPTIONS[kind]], workspace)
    server.variables = {"SERVING_PACKED_CACHE_DIR": cache, "SERVING_SPARE_PROCESS": "false"}
    return server


def _most_weights(server: rollserve.Rollserve) -> int:
    """Of any of its processes. All of a process's weights are in the one file that it maps."""
    files = (Path(part.path) for process in process_tree(server.pid) for part in process.memory_maps())
    if not (sizes := [file.stat().st_size for file in files if file.name == TENSORS]):
        raise BenchmarkError("the weights are not mapped from the packed cache; the server's log says why")
    return max(sizes)


def measure(precisions: Sequence[str], harness: Harness) -> None:
    for precision in precisions:
        names = [contender_name(kind, precision) for kind in _OPTIONS]
        with TemporaryDirectory(dir=harness.run.workspace.root) as cache:
            for kind, name in zip(_OPTIONS, names, strict=True):
                server = harness.server(name, partial(_prepare, kind, precision, cache))
                harness.record(task_name(WEIGHTS), name, 1, {"bytes": _most_weights(server)})
                server.answer(WARM_UP.draw(harness.vocabulary, 0), WARM_UP.clients)
            for workload in (WORKLOADS[name] for name in TIMED):
                for number, name in running_order(names, harness.run.rounds):
                    requests = workload.draw(harness.vocabulary, number)
                    harness.time(task_name(workload.name), name, number, requests, workload.clients)
            harness.stop(*names)
