"""What rollserve has to achieve, and whether a run shows it."""

from dataclasses import dataclass

from benchmarks.contenders.roster import LABELS, OURS
from benchmarks.results import Results

MEGABYTE = 1_000_000

_TIMES_FASTEST_PEER = {"single": 0.75, "mixed": 0.9, "prefix": 2.5}
_LOAD_TIMES_WEIGHTS = 1.2
_LOAD_ALLOWANCE_MB = 600


@dataclass(frozen=True)
class Verdict:
    target: str
    measured: str
    ratio: float
    met: bool


def judge(results: Results) -> list[Verdict]:
    """One verdict for each target that the run has the figures for."""
    if OURS not in results.contenders:
        return []
    peers = [contender for contender in results.contenders if contender != OURS]
    speeds = [_judge_speed(results, workload, peers) for workload in results.workloads if peers]
    return [*speeds, _judge_load_memory(results)]


def _judge_speed(results: Results, workload: str, peers: list[str]) -> Verdict:
    rates = {contender: results.speed(contender, workload).tokens_per_second for contender in results.contenders}
    fastest = max(peers, key=rates.__getitem__)
    ratio, least = rates[OURS] / rates[fastest], _TIMES_FASTEST_PEER[workload]
    return Verdict(
        target=f"{workload}: at least {least}x the fastest peer",
        measured=f"{rates[OURS]:.0f} tokens/s against {rates[fastest]:.0f} for {LABELS[fastest]}",
        ratio=ratio,
        met=ratio >= least,
    )


def _judge_load_memory(results: Results) -> Verdict:
    peak = results.load_peak_bytes(OURS)
    limit = _LOAD_TIMES_WEIGHTS * results.weight_bytes + _LOAD_ALLOWANCE_MB * MEGABYTE
    return Verdict(
        target=f"peak memory during a load: under {_LOAD_TIMES_WEIGHTS}x the weights plus {_LOAD_ALLOWANCE_MB} MB",
        measured=f"{peak / MEGABYTE:.0f} MB against a limit of {limit / MEGABYTE:.0f} MB",
        ratio=peak / limit,
        met=peak < limit,
    )
