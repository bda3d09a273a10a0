"""The targets and the table of the part `restarts`."""

from functools import partial

from benchmarks.parts import restarts
from benchmarks.records import ModelRecord, RunRecords
from benchmarks.reporting.markdown import table
from benchmarks.reporting.verdicts import MEGABYTE, Comparison, PerformanceTarget, Verdict, quotient

SECOND_WORKER_BYTES = 300 * MEGABYTE
MEASURES = {
    restarts.LAUNCH: ("Launch to first token, against a transformers script", "ms", 0.5),
    restarts.WAKE: ("Waking to first token, against a new llama-cpp-python process", "ms", 1.0),
    restarts.REPLACE: ("Killing the worker to next token, against the same", "ms", 1.0),
    restarts.SECOND_WORKER: ("Memory that a second worker adds, against 300 MB and its cache", "MB", 1.0),
    restarts.SEEN_PROMPT: ("First token of 2,000 seen before a restart, against the first time", "ms", 0.1),
}


def _compare(task: str, precision: str, results: RunRecords, model: ModelRecord) -> Comparison | None:
    ours, other = (results.median(model.name, f"{restarts.PART} {task}", precision, one) for one in ("ours", "other"))
    return quotient(ours, other and other + SECOND_WORKER_BYTES * (task == restarts.SECOND_WORKER))


def judge(results: RunRecords) -> list[Verdict]:
    targets = [
        PerformanceTarget(f"{text}, at {precision}", partial(_compare, task, precision), unit, max_ratio=limit)
        for task, (text, unit, limit) in MEASURES.items()
        for precision in restarts.PRECISIONS
    ]
    cases = ((target, model) for model in results.models for target in targets)
    return [Verdict(target, model.name, found) for target, model in cases if (found := target.compare(results, model))]


def render(results: RunRecords) -> str:
    rows = [[one.model.rpartition("/")[2], one.target.text, one.target.goal, one.text] for one in judge(results)]
    note = "The model has been loaded before, and all files are in the page cache. Memory is the proportional set size."
    return table("Targets for starting again", ["Model", "Measure", "Target", "Measured"], rows, note)
