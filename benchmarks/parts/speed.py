"""The workloads, on rollserve and its peers in turn."""

from collections.abc import Callable, Mapping

from benchmarks.contenders.registry import GENERATE, INT8, UNCHUNKED, engine_of, is_peer
from benchmarks.harness import Harness, rotated
from benchmarks.workspace import BenchmarkError
from rollserve.client.workloads import Workload

PART = "speed"
# Staggered endings walk through every batch size, since some engines compile a kernel per shape on first meeting it.
WARM_UP = Workload("warm-up", clients=16, requests=16, own_tokens=(32, 160), new_tokens=(4, 34))
# Runs differ by up to a fifth, so a peer that is further behind than this will not turn out the fastest.
MIN_SHARE_OF_FASTEST = 0.75
MIN_SHARE_OF_OWN_BEST = 0.95
# With one short prompt there is nothing to chunk, and int8 has no target on prefix.
_SKIPPED = {(UNCHUNKED, "single"), (INT8, "prefix")}


def measure(harness: Harness) -> None:
    """All of one workload's rounds come before the next's, so that none inherits the long contexts of a later one."""
    names = [name for name in harness.run.contenders if name != GENERATE or harness.is_reference]
    names = [name for name in names if _warm_up(harness, name)]
    try:
        for workload in harness.run.workloads:
            failed = _run_rounds(harness, workload, [name for name in names if (name, workload.name) not in _SKIPPED])
            names = [name for name in names if name not in failed]
    finally:
        harness.stop(*filter(is_peer, harness.run.contenders))


def competitive_peers(rates: Mapping[str, float]) -> list[str]:
    """The peers that may be the fastest, given each one's first round. Each engine keeps only its best settings."""

    def best_of(engine: str) -> float:
        return max(rate for name, rate in rates.items() if engine_of(name) == engine)

    close = [name for name, rate in rates.items() if rate >= MIN_SHARE_OF_FASTEST * max(rates.values())]
    return [
        name for name in close if name != GENERATE and rates[name] >= MIN_SHARE_OF_OWN_BEST * best_of(engine_of(name))
    ]


def _warm_up(harness: Harness, name: str) -> bool:
    try:
        contender = harness.contender(name)
        if name != GENERATE:  # It compiles nothing, and is slow.
            contender.answer(WARM_UP.draw(harness.vocabulary, 0), WARM_UP.clients)
    except BenchmarkError as error:
        harness.record_failure(name, PART, error)
        return False
    return True


def _run_rounds(harness: Harness, workload: Workload, names: list[str]) -> set[str]:
    def time(name: str, number: int) -> None:
        requests = workload.draw(harness.vocabulary, harness.run.seed + number)
        harness.time(workload.name, name, number, requests, workload.clients, workload.shared_tokens)

    return take_turns(harness, PART, workload.name, names, time, competitive_peers)


def take_turns(
    harness: Harness,
    part: str,
    task: str,
    names: list[str],
    time: Callable[[str, int], None],
    competitive: Callable[[Mapping[str, float]], list[str]],
    rounds: int | None = None,
) -> set[str]:
    """Only the `competitive` peers go on after the first round. Returns the contenders that failed."""
    failed = set()
    for number in range(1, (rounds or harness.run.rounds) + 1):
        for name in rotated(names, number):
            try:
                time(name, number)
            except BenchmarkError as error:
                harness.record_failure(name, part, error)
                failed.add(name)
        names = [name for name in names if name not in failed]
        if number == 1:
            samples = harness.run.results.samples(harness.checkpoint.name, task)
            rates = {one.contender: one.figures["tokens_per_second"] for one in samples if one.contender in names}
            kept = competitive({name: rate for name, rate in rates.items() if is_peer(name)})
            names = [name for name in names if not is_peer(name) or name in kept]
    return failed
