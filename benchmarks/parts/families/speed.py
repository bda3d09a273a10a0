"""One workload on a family's file, on rollserve and on llama.cpp in turn."""

from collections.abc import Mapping
from dataclasses import replace

from benchmarks.checkpoint import GgufFolder
from benchmarks.contenders.four_bit import ENTRIES, LLAMA_CPP, Q4_0, ours
from benchmarks.contenders.registry import is_peer
from benchmarks.harness import Harness, speed_figures
from benchmarks.parts import speed
from benchmarks.workspace import BenchmarkError
from rollserve.client.workloads import Workload

PART = "families"
WORKLOADS = ("single", "mixed")
OURS = ours(Q4_0)
PEERS = [
    name
    for name, one in ENTRIES.items()
    if (one.engine, one.weights) == (LLAMA_CPP, Q4_0) and "single" in one.workloads
]


def part_name(task: str) -> str:
    """Each task is recorded as a part, so that one can be run again and laid over the others."""
    return f"{PART} {task}"


def measure(workload: Workload, harness: Harness) -> None:
    """A round of mixed takes minutes. So there is one, and only for the peer's settings that won the warm-up."""
    checkpoint, is_long = harness.checkpoint, workload.clients > 1
    assert isinstance(checkpoint, GgufFolder)
    rates = _warm_up(harness, workload, [name for name in (OURS, *PEERS) if name in harness.run.contenders])
    names = [name for name in rates if not is_long or name in (OURS, _fastest_peer(rates))]

    def time(name: str, number: int) -> None:
        requests = workload.draw(harness.vocabulary, harness.run.seed + number)
        figures, traces = harness.measure(name, requests, workload.clients)
        harness.record(workload.name, name, number, figures | {"step_bytes": checkpoint.step_bytes}, traces)

    part, rounds = part_name(workload.name), 1 if is_long else None
    speed.take_turns(harness, part, workload.name, names, time, speed.competitive_peers, rounds)


def _fastest_peer(rates: Mapping[str, float]) -> str | None:
    return max(filter(is_peer, rates), key=rates.__getitem__, default=None)


def _warm_up(harness: Harness, workload: Workload, names: list[str]) -> dict[str, float]:
    """The speed of those that can run the workload, on a small copy of it that walks through every batch size."""
    clients, rates = workload.clients, {}
    short = replace(speed.WARM_UP, clients=clients, requests=clients, own_tokens=(4, 24), new_tokens=(4, 4 + clients))
    for name in names:
        try:
            traces = harness.contender(name).answer(short.draw(harness.vocabulary, 0), clients)
        except BenchmarkError as error:
            harness.record_failure(name, part_name(workload.name), error)
        else:
            rates[name] = speed_figures(traces)["tokens_per_second"]
    return rates
