"""One DeepSpeed rank against two. Run only when asked for."""

from benchmarks.contenders.processes import process_tree
from benchmarks.contenders.registry import RANKS
from benchmarks.harness import Harness, running_order
from benchmarks.parts.speed import WARM_UP
from rollserve.client.workloads import WORKLOADS

RANK_MEMORY = "rank memory"
RANK_WORKLOADS = ("single", "mixed")


def measure(harness: Harness) -> None:
    for name in RANKS:
        server = harness.server(name)
        workers = [one for one in process_tree(server.pid) if "rollserve_engine.worker" in one.cmdline()]
        for number, worker in enumerate(sorted(workers, key=lambda one: one.create_time()), start=1):
            size = worker.memory_info()  # Without mapped files: every process shares the pages of its libraries.
            harness.record(RANK_MEMORY, name, number, {"own_bytes": size.rss - getattr(size, "shared", 0)})
        server.answer(WARM_UP.draw(harness.vocabulary, 0), WARM_UP.clients)
    for workload in (WORKLOADS[name] for name in RANK_WORKLOADS):
        for number, name in running_order(list(RANKS), harness.run.rounds):
            harness.time(workload.name, name, number, workload.draw(harness.vocabulary, number), workload.clients)
    harness.stop(*RANKS)
