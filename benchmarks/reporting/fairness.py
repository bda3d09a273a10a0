"""The targets and the table of the part `fairness`."""

import statistics
from functools import partial

from benchmarks.parts.fairness import PART, PRECISIONS
from benchmarks.records import ModelRecord, RunRecords
from benchmarks.reporting.markdown import short_name, table
from benchmarks.reporting.verdicts import Comparison, PerformanceTarget, Verdict, quotient


def _compare(over: str, under: str, precision: str, results: RunRecords, model: ModelRecord) -> Comparison | None:
    """Of means, in which the drift of the windows cancels."""
    figures = [results.values(model.name, PART, precision, figure) for figure in (over, under)]
    return quotient(*map(statistics.mean, figures)) if all(figures) else None


TARGETS = [
    PerformanceTarget(f"{text}, at {precision}", partial(_compare, over, under, precision), unit, *bounds)
    for text, over, under, unit, bounds in (
        ("A short request behind 100 long ones, against its time alone", "behind", "alone", "ms", (None, 5)),
        ("The same while their prompts are being read", "behind_prompts", "alone", "ms", (None, 5)),
        ("Total throughput, against the long ones alone", "shared", "undisturbed", "tokens/s", (0.9, None)),
    )
    for precision in PRECISIONS
]


def judge(results: RunRecords) -> list[Verdict]:
    cases = ((target, model) for model in results.models for target in TARGETS)
    return [Verdict(target, model.name, found) for target, model in cases if (found := target.compare(results, model))]


def render(results: RunRecords) -> str:
    rows = [[short_name(one.model), one.target.text, one.target.goal, one.text] for one in judge(results)]
    note = "The short request has 16 prompt tokens and 16 new ones. The long ones are another client's."
    return table("Targets for fairness", ["Model", "Measure", "Target", "Measured"], rows, note)
