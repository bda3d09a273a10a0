"""The targets and the table of the part `embeddings`."""

from functools import partial

from benchmarks.parts.embeddings import CLIENTS, MODEL, OURS, PART, PEER
from benchmarks.records import ModelRecord, RunRecords
from benchmarks.reporting.markdown import short_name, table
from benchmarks.reporting.verdicts import PerformanceTarget, Verdict, medians

TARGETS = {
    name: PerformanceTarget(name, partial(medians, PART, name, PEER, "texts_per_second"), "texts/s", min_ratio=1.5)
    for name in OURS
}


def judge(results: RunRecords) -> list[Verdict]:
    model = ModelRecord(MODEL, 0, has_targets=False)
    return [Verdict(target, MODEL, found) for target in TARGETS.values() if (found := target.compare(results, model))]


def render(results: RunRecords) -> str:
    rows = [
        [
            one.target.text,
            one.target.goal,
            one.text,
            f"{min(results.values(MODEL, PART, one.target.text, 'cosine')):.6f}",
        ]
        for one in judge(results)
    ]
    size = results.median(MODEL, PART, PEER, "batch_size") or 0
    note = (
        f"{short_name(MODEL)} on texts of mixed lengths, from {CLIENTS} clients over HTTP. {PEER} is called as a "
        f"library with all the texts at once, at its best batch size, which was {size:.0f}."
    )
    return table("Embeddings", ["Contender", "Target", f"Against {PEER}", "Lowest cosine"], rows, note)
