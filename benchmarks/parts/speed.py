"""The workloads, on rollserve and its peers in turn."""

from collections.abc import Mapping

from benchmarks.contenders.roster import GENERATE, INT8, PEERS, UNCHUNKED, engine_of
from benchmarks.errors import BenchmarkError
from benchmarks.stage import Stage, rotated
from rollserve.client.workloads import Workload

PART = "speed"
# Staggered endings walk through every batch size, since some engines compile a kernel per shape on first meeting it.
WARM_UP = Workload("warm-up", clients=16, requests=16, own_tokens=(32, 160), new_tokens=(4, 34))
# Runs differ by up to a fifth, so a peer that is further behind than this will not turn out the fastest.
CLOSE_BEHIND = 0.75
LEVEL = 0.95
# With one short prompt there is nothing to chunk, and int8 has no target on prefix.
_SITS_OUT = {(UNCHUNKED, "single"), (INT8, "prefix")}


def measure(stage: Stage) -> None:
    """All of one workload's rounds come before the next's, so that none inherits the long contexts of a later one."""
    names = [name for name in stage.run.contenders if name != GENERATE or stage.is_reference]
    names = [name for name in names if _enters(stage, name)]
    try:
        for workload in stage.run.workloads:
            failed = _race(stage, workload, [name for name in names if (name, workload.name) not in _SITS_OUT])
            names = [name for name in names if name not in failed]
    finally:
        stage.stop(*PEERS)


def still_in_the_race(rates: Mapping[str, float]) -> list[str]:
    """The peers that may be the fastest, given each one's first round. An engine goes on with its best settings."""

    def best_of(engine: str) -> float:
        return max(rate for name, rate in rates.items() if engine_of(name) == engine)

    close = [name for name, rate in rates.items() if rate >= CLOSE_BEHIND * max(rates.values())]
    return [name for name in close if name != GENERATE and rates[name] >= LEVEL * best_of(engine_of(name))]


def _enters(stage: Stage, name: str) -> bool:
    try:
        contender = stage.contender(name)
        if name != GENERATE:  # It compiles nothing, and is slow.
            contender.answer(WARM_UP.draw(stage.vocabulary, 0), WARM_UP.clients)
    except BenchmarkError as error:
        stage.give_up_on(name, PART, error)
        return False
    return True


def _race(stage: Stage, workload: Workload, names: list[str]) -> set[str]:
    """Gives those that failed."""
    failed = set()
    for number in range(1, stage.run.rounds + 1):
        requests = workload.draw(stage.vocabulary, number)
        for name in rotated(names, number):
            try:
                stage.time(workload.name, name, number, requests, workload.clients, workload.shared_tokens)
            except BenchmarkError as error:
                stage.give_up_on(name, PART, error)
                failed.add(name)
        names = [name for name in names if name not in failed]
        if number == 1:
            samples = stage.run.results.samples(stage.checkpoint.name, workload.name)
            peers = {one.contender: one.figures["tokens_per_second"] for one in samples if one.contender in PEERS}
            names = [name for name in names if name not in PEERS or name in still_in_the_race(peers)]
    return failed
