"""One workload at 4 bits, on rollserve and its peers in turn."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from benchmarks import roofline
from benchmarks.contenders.four_bit import ENTRIES, GGUF_FILES, LONG_CONTEXT, PREFILL
from benchmarks.contenders.registry import is_peer
from benchmarks.harness import Harness
from benchmarks.parts import speed
from benchmarks.parts.four_bit.weights import weight_bytes
from benchmarks.workspace import BenchmarkError
from rollserve.client.workloads import BenchRequest, Workload

PART = "4-bit"


def part_name(workload: Workload) -> str:
    """Each workload is recorded as a part, so that one can be run again and laid over the others."""
    return f"{PART} {workload.name}"


def measure(workload: Workload, harness: Harness) -> None:
    chosen = [name for name in ENTRIES if name in harness.run.contenders]
    names = [name for name in chosen if workload.name in ENTRIES[name].workloads]
    later = harness.run.workloads[harness.run.workloads.index(workload) :]
    # Together they would not fit in memory. A peer is quick to load again.
    needed = [
        name for name in chosen if not is_peer(name) and any(one.name in ENTRIES[name].workloads for one in later)
    ]
    harness.stop(*(name for name in chosen if name not in names + needed))
    names = [name for name in names if _warm_up(harness, workload, name)]
    rates: dict[str, float] = {}  # of the peers, in the first round

    def time(name: str, number: int) -> None:
        requests = _requests(harness, workload, number)
        figures, traces = harness.measure(name, requests, workload.clients)
        size = weight_bytes(ENTRIES[name], harness.run.workspace, harness.checkpoint)
        figures |= {"weight_bytes": size, "step_bytes": size}
        figures |= _own_figures(harness, workload, figures)
        harness.record(workload.name, name, number, figures, traces)
        if number == 1 and is_peer(name):
            rates[name] = figures["tokens_per_second"]
            harness.stop(*rates.keys() - competitive_peers(rates))

    speed.take_turns(harness, part_name(workload), workload.name, names, time, competitive_peers)


def competitive_peers(rates: Mapping[str, float]) -> list[str]:
    """Those that may be the fastest peer on any one file."""
    by_file = ({name: rate for name, rate in rates.items() if ENTRIES[name].is_peer_on(file)} for file in GGUF_FILES)
    kept = {name for group in by_file for name in speed.competitive_peers(group)}
    return [name for name in rates if name in kept]


def _requests(harness: Harness, workload: Workload, number: int) -> Sequence[BenchRequest]:
    """The long prompt takes minutes to compute and is not timed, so it stays in each contender's prefix cache."""
    return workload.draw(harness.vocabulary, harness.run.seed + (0 if workload is LONG_CONTEXT else number))


def _warm_up(harness: Harness, workload: Workload, name: str) -> bool:
    # As `speed.WARM_UP`, staggered endings walk through every batch size. It is shorter, for a larger model.
    clients = workload.clients
    short = replace(speed.WARM_UP, clients=clients, requests=clients, own_tokens=(4, 12), new_tokens=(4, 4 + clients))
    requests = _requests(harness, workload if workload is LONG_CONTEXT else short, 0)
    try:
        harness.contender(name).answer(requests, clients)
    except BenchmarkError as error:
        harness.record_failure(name, part_name(workload), error)
        return False
    return True


def _own_figures(harness: Harness, workload: Workload, figures: Mapping[str, float]) -> dict[str, float]:
    """For the two workloads whose speed is not output tokens over wall time."""
    prompt_tokens, shape = workload.own_tokens[0], harness.checkpoint.shape
    if workload is PREFILL:
        return {"tokens_per_second": prompt_tokens / figures["seconds"], "timed_tokens": prompt_tokens}
    if workload is LONG_CONTEXT:
        return roofline.decode_step(shape, prompt_tokens) | {
            "tokens_per_second": 1 / figures["per_token_p50"],
            "step_bytes": figures["step_bytes"] + prompt_tokens * shape.cache_bytes_per_token / 2,  # at 8 bits
        }
    return {}
