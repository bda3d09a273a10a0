"""One DeepSpeed rank against two. Run only when asked for."""

from benchmarks.contenders.roster import RANKS
from benchmarks.memory import process_tree
from benchmarks.parts.speed import WARM_UP
from benchmarks.stage import Stage, running_order
from rollserve.client.workloads import WORKLOADS

RANK_MEMORY = "rank memory"
RANK_WORKLOADS = ("single", "mixed")


def measure(stage: Stage) -> None:
    for name in RANKS:
        server = stage.server(name)
        workers = [one for one in process_tree(server.pid) if "rollserve_engine.worker" in one.cmdline()]
        for number, worker in enumerate(sorted(workers, key=lambda one: one.create_time()), start=1):
            size = worker.memory_info()  # Without mapped files: every process shares the pages of its libraries.
            stage.record(RANK_MEMORY, name, number, {"own_bytes": size.rss - getattr(size, "shared", 0)})
        server.answer(WARM_UP.draw(stage.vocabulary, 0), WARM_UP.clients)
    for workload in (WORKLOADS[name] for name in RANK_WORKLOADS):
        for number, name in running_order(list(RANKS), stage.run.rounds):
            stage.time(workload.name, name, number, workload.draw(stage.vocabulary, number), workload.clients)
    stage.stop(*RANKS)
