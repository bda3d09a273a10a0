"""What rollserve has to achieve, and whether a run shows it."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from benchmarks.contenders.roster import DEFAULTS, INT8, OURS, PEERS
from benchmarks.parts.footprint import MEMORY
from benchmarks.parts.front_end import BARE, FRONT_END, STREAMS
from benchmarks.parts.long_prompt import LONG_PROMPT
from benchmarks.parts.perplexity import PERPLEXITY
from benchmarks.parts.sampling import SAMPLING
from benchmarks.parts.speculation import CHAT, EDITING
from benchmarks.parts.start import SCRIPT, START
from benchmarks.results import NO_MODEL, Model, Results
from benchmarks.stage import LOAD

MEGABYTE = 1_000_000
_ALLOWANCE = 600 * MEGABYTE
_LOAD_TIMES_WEIGHTS = 1.2
_UNITS = {"tokens/s": (1, 0), "ms": (1e-3, 1), "s": (1, 1), "MB": (MEGABYTE, 0), "": (1, 2)}  # size and decimals


class Comparison(NamedTuple):
    ratio: float
    over: float
    under: float


@dataclass(frozen=True)
class Target:
    text: str
    compare: Callable[[Results, Model], Comparison | None]
    unit: str
    least: float | None = None
    most: float | None = None

    @property
    def goal(self) -> str:
        return f"≥ {self.least:g}x" if self.least else f"≤ {self.most:g}x"


@dataclass(frozen=True)
class Verdict:
    target: Target
    model: str
    comparison: Comparison

    @property
    def met(self) -> bool:
        ratio = self.comparison.ratio
        return (self.target.least or 0) <= ratio <= (self.target.most or ratio)

    @property
    def figures(self) -> str:
        size, decimals = _UNITS[self.target.unit]
        over, under = (f"{value / size:.{decimals}f}" for value in self.comparison[1:])
        return f"{over} / {under} {self.target.unit}".strip()


def fastest_peer(results: Results, model: str, workload: str) -> str | None:
    rates = {peer: rate for peer in PEERS if (rate := results.median(model, workload, peer))}
    return max(rates, key=rates.__getitem__, default=None)


def _quotient(over: float | None, under: float | None) -> Comparison | None:
    return Comparison(over / under, over, under) if over and under else None


def _medians(task: str, over: str, under: str, figure: str, results: Results, model: Model) -> Comparison | None:
    return _quotient(*(results.median(model.name, task, name, figure) for name in (over, under)))


def _against_peers(workload: str, results: Results, model: Model) -> Comparison | None:
    peer = fastest_peer(results, model.name, workload)
    return _medians(workload, OURS, peer, "tokens_per_second", results, model) if peer else None


def _paired(task: str, over: str, under: str, figure: str, results: Results, model: Model) -> Comparison | None:
    """The median of the pairs' ratios, in which the machine's drift cancels."""
    ratios = results.paired_ratios(model.name, task, over, under, figure)
    medians = _medians(task, over, under, figure, results, model)
    return medians._replace(ratio=statistics.median(ratios)) if medians and ratios else None


def _long_prompt(over: str, under: str, results: Results, model: Model) -> Comparison | None:
    ratios = [one.figures[over] / one.figures[under] for one in results.samples(model.name, LONG_PROMPT)]
    medians = _quotient(*(results.median(model.name, LONG_PROMPT, DEFAULTS, figure) for figure in (over, under)))
    return medians and medians._replace(ratio=statistics.median(ratios))


def _memory(results: Results, model: Model) -> Comparison | None:
    peak, cache = (results.median(model.name, MEMORY, DEFAULTS, figure) for figure in ("peak_bytes", "cache_bytes"))
    return _quotient(peak, model.weight_bytes + (cache or 0) + _ALLOWANCE)


def _load_memory(results: Results, model: Model) -> Comparison | None:
    peaks = [peak for name in (OURS, DEFAULTS) for peak in results.values(model.name, LOAD, name, "peak_bytes")]
    return _quotient(max(peaks, default=None), _LOAD_TIMES_WEIGHTS * model.weight_bytes + _ALLOWANCE)


def _speed(task: str, over: str, under: str) -> Callable[[Results, Model], Comparison | None]:
    return partial(_medians, task, over, under, "tokens_per_second")


TARGETS = [
    Target("single, against the fastest peer", partial(_against_peers, "single"), "tokens/s", least=1),
    Target("mixed, against the fastest peer", partial(_against_peers, "mixed"), "tokens/s", least=1.3),
    Target("prefix, against the fastest peer", partial(_against_peers, "prefix"), "tokens/s", least=4),
    Target(
        "Speculation on editing, against none",
        partial(_paired, EDITING, DEFAULTS, OURS, "tokens_per_second"),
        "tokens/s",
        least=1.5,
    ),
    Target(
        "Speculation on chat: time a token, against none",
        partial(_paired, CHAT, DEFAULTS, OURS, "per_token_p50"),
        "ms",
        most=1.03,
    ),
    Target("int8 on single, against 16 bits", _speed("single", INT8, OURS), "tokens/s", least=1.3),
    Target("int8 on mixed, against 16 bits", _speed("mixed", INT8, OURS), "tokens/s", least=1.2),
    Target("int8's perplexity, against 16 bits", partial(_medians, PERPLEXITY, INT8, OURS, PERPLEXITY), "", most=1.02),
    Target(
        "A 2,000-token prompt among 8 streams: their longest gap, against their median before",
        partial(_long_prompt, "longest_gap", "gap_before"),
        "ms",
        most=5,
    ),
    Target("That prompt's first token, against its time alone", partial(_long_prompt, "beside", "alone"), "s", most=2),
    Target(
        "A step of 16 that samples, against a greedy one",
        partial(_paired, SAMPLING, "sampled", "greedy", "step"),
        "ms",
        most=1.07,
    ),
    Target("Memory on mixed, against weights + KV in use + 600 MB", _memory, "MB", most=1),
    Target("Memory during a load, against 1.2 x weights + 600 MB", _load_memory, "MB", most=1),
    Target(
        "Start to first token, against a transformers script",
        partial(_medians, START, DEFAULTS, SCRIPT, "seconds"),
        "s",
        most=1.5,
    ),
]
FRONT_END_TARGET = Target(
    f"Front end alone on {STREAMS} streams, against a bare route (no model)",
    _speed(FRONT_END, OURS, BARE),
    "tokens/s",
    least=0.8,
)


def judge(results: Results) -> list[Verdict]:
    """One verdict for each target and model that the run has the figures for."""
    cases = [(target, model) for target in TARGETS for model in results.models if model.has_targets]
    cases.append((FRONT_END_TARGET, Model(NO_MODEL, 0, has_targets=True)))
    return [Verdict(target, model.name, found) for target, model in cases if (found := target.compare(results, model))]
