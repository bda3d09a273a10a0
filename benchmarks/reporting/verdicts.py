"""A target is a bound on the ratio of two figures, and a verdict says whether a run kept it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from benchmarks.records import ModelRecord, RunRecords

MEGABYTE = 1_000_000
MEMORY_ALLOWANCE = 600 * MEGABYTE
# Each one's size and decimals.
_UNITS = {
    "tokens/s": (1, 1),
    "texts/s": (1, 0),
    "ms": (1e-3, 1),
    "s": (1, 1),
    "MB": (MEGABYTE, 0),
    "nats": (1, 4),
    "": (1, 2),
}


class Comparison(NamedTuple):
    ratio: float
    over: float
    under: float


@dataclass(frozen=True)
class PerformanceTarget:
    text: str
    compare: Callable[[RunRecords, ModelRecord], Comparison | None]
    unit: str
    min_ratio: float | None = None
    max_ratio: float | None = None

    @property
    def goal(self) -> str:
        return f"≥ {self.min_ratio:g}x" if self.min_ratio else f"≤ {self.max_ratio:g}x"


@dataclass(frozen=True)
class Verdict:
    target: PerformanceTarget
    model: str
    comparison: Comparison

    @property
    def met(self) -> bool:
        ratio = self.comparison.ratio
        return (self.target.min_ratio or 0) <= ratio <= (self.target.max_ratio or ratio)

    @property
    def text(self) -> str:
        ratio, goal = self.comparison.ratio, self.target.min_ratio or self.target.max_ratio
        # A miss must not be rounded into the goal.
        shown = f"{ratio:.4f}" if round(ratio, 2) == goal and not self.met else f"{ratio:.2f}"
        size, decimals = _UNITS[self.target.unit]
        over, under = (f"{value / size:.{decimals}f}" for value in self.comparison[1:])
        figures = f"{over} / {under} {self.target.unit}".strip()
        return f"{'met' if self.met else '**missed**'}: {shown}x ({figures})"


def fastest(results: RunRecords, model: str, workload: str, contenders: Iterable[str]) -> str | None:
    rates = {name: rate for name in contenders if (rate := results.median(model, workload, name))}
    return max(rates, key=rates.__getitem__, default=None)


def quotient(over: float | None, under: float | None) -> Comparison | None:
    return Comparison(over / under, over, under) if over and under else None


def medians(
    task: str, over: str, under: str, figure: str, results: RunRecords, model: ModelRecord
) -> Comparison | None:
    return quotient(*(results.median(model.name, task, name, figure) for name in (over, under)))


def speed_ratio(task: str, over: str, under: str) -> Callable[[RunRecords, ModelRecord], Comparison | None]:
    return partial(medians, task, over, under, "tokens_per_second")
