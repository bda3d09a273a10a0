"""The part `embeddings`: its verdicts, and a small run of it."""

import pytest

from benchmarks.harness import Run
from benchmarks.parts import embeddings
from benchmarks.parts.embeddings import MODEL, OURS, PART, PEER
from benchmarks.records import MachineRecord, RunRecords, Sample
from benchmarks.reporting import tables
from benchmarks.reporting.targets import judge
from benchmarks.workspace import Workspace


def test_each_size_of_request_is_judged_against_the_peer():
    results = RunRecords([MachineRecord("a processor", 2, 1)])
    assert "Embeddings" not in tables.render(results)
    results.add(Sample(MODEL, PART, PEER, 1, {"texts_per_second": 100, "batch_size": 16}))
    for name, rate in zip(OURS, (140, 200), strict=True):
        results.add(Sample(MODEL, PART, name, 1, {"texts_per_second": rate, "cosine": 0.99991}))
    assert [verdict.met for verdict in judge(results)] == [False, True]
    assert all(text in tables.render(results) for text in ("2.00x (200 / 100 texts/s)", "0.999910", "was 16"))


@pytest.mark.slow
def test_a_small_run_records_every_contender(tmp_path):
    results = RunRecords()
    embeddings.measure(Run(Workspace(tmp_path), results, 1, [], [], ""), count=24)
    assert {sample.contender for sample in results.samples(MODEL, PART)} == {*OURS, PEER}
    assert len(judge(results)) == len(OURS)
