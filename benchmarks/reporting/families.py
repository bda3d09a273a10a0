"""The targets and the table of the part `families`."""

import statistics
from functools import partial

from benchmarks.contenders.four_bit import LABELS
from benchmarks.parts.families.models import MODEL_NAMES
from benchmarks.parts.families.second_turn import CONVERSATION, SECOND_TURN
from benchmarks.parts.families.speed import OURS, PEERS, WORKLOADS
from benchmarks.records import ModelRecord, RunRecords
from benchmarks.reporting.markdown import megabytes, rate_cell, table
from benchmarks.reporting.verdicts import Comparison, PerformanceTarget, Verdict, fastest, quotient, speed_ratio


def _against_llama_cpp(workload: str, results: RunRecords, model: ModelRecord) -> Comparison | None:
    peer = fastest(results, model.name, workload, PEERS)
    return speed_ratio(workload, OURS, peer)(results, model) if peer else None


def _second_turn(results: RunRecords, model: ModelRecord) -> Comparison | None:
    ratios = [one.figures["second"] / one.figures["first"] for one in results.samples(model.name, SECOND_TURN)]
    found = quotient(*(results.median(model.name, SECOND_TURN, OURS, turn) for turn in ("second", "first")))
    return found and found._replace(ratio=statistics.median(ratios))


TARGETS = [
    *(
        PerformanceTarget(f"{one}, against llama.cpp", partial(_against_llama_cpp, one), "tokens/s", min_ratio=1.2)
        for one in WORKLOADS
    ),
    PerformanceTarget(
        f"First token of a {CONVERSATION.own_tokens[0]:,}-token conversation's second turn, against the first's",
        _second_turn,
        "ms",
        max_ratio=0.1,
    ),
]


def _models(results: RunRecords) -> list[ModelRecord]:
    return [model for model in results.models if model.name in MODEL_NAMES]


def judge(results: RunRecords) -> list[Verdict]:
    cases = ((target, model) for model in _models(results) for target in TARGETS)
    return [Verdict(target, model.name, found) for target, model in cases if (found := target.compare(results, model))]


def render(results: RunRecords) -> str:
    return "\n\n".join(filter(None, (_targets(results), _throughput(results))))


def _targets(results: RunRecords) -> str:
    rows = [[one.model, one.target.text, one.target.goal, one.text] for one in judge(results)]
    note = "Each model is a Q4_0 file of random weights, with the real model's widths and fewer layers."
    return table("Targets for a Gemma, a mixture and a hybrid", ["Model", "Measure", "Target", "Measured"], rows, note)


def _throughput(results: RunRecords) -> str:
    rows = [
        [
            model.name,
            megabytes(model.weight_bytes),
            LABELS[name],
            *(rate_cell(results, model.name, workload, name, decimals=1, spread=True) for workload in WORKLOADS),
        ]
        for model in _models(results)
        for name in (OURS, *PEERS)
    ]
    header, timed = ["Model", "File, MB", "Contender", *WORKLOADS], [row for row in rows if any(row[3:])]
    note = "Tokens/s: the median and the range of the rounds. A figure with no range is from one round."
    return table("Every contender on those models", header, timed, note)
