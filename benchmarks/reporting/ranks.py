"""The targets and the table of the part `ranks`."""

from functools import partial

from benchmarks.parts.ranks import ONE_PROCESS, PRECISIONS, TIMED, TWO_RANKS, WEIGHTS, contender_name, task_name
from benchmarks.records import RunRecords
from benchmarks.reporting.markdown import short_name, table
from benchmarks.reporting.verdicts import PerformanceTarget, Verdict, medians

MIN_SPEED, MAX_WEIGHTS = 0.8, 0.55


def _targets(precision: str) -> list[PerformanceTarget]:
    pair = contender_name(TWO_RANKS, precision), contender_name(ONE_PROCESS, precision)
    speeds = {name: partial(medians, task_name(name), *pair, "tokens_per_second") for name in TIMED}
    weights = partial(medians, task_name(WEIGHTS), *pair, "bytes")
    return [
        *(PerformanceTarget(f"{name}, at {precision}", own, "tokens/s", MIN_SPEED) for name, own in speeds.items()),
        PerformanceTarget(f"The larger rank's weights, at {precision}", weights, "MB", max_ratio=MAX_WEIGHTS),
    ]


def judge(results: RunRecords) -> list[Verdict]:
    cases = ((target, model) for model in results.models for precision in PRECISIONS for target in _targets(precision))
    return [Verdict(target, model.name, found) for target, model in cases if (found := target.compare(results, model))]


def render(results: RunRecords) -> str:
    rows = [[short_name(one.model), one.target.text, one.target.goal, one.text] for one in judge(results)]
    note = "Two ranks with half of the cores each, against one process with all of them."
    return table("Targets for tensor parallelism", ["Model", "Measure", "Target", "Measured"], rows, note)
