"""Verdicts and the performance page, from invented records."""

import json

import pytest
from click.testing import CliRunner

from benchmarks.__main__ import main
from benchmarks.records import Failure, Finished, MachineRecord, ModelRecord, RunRecords, Sample
from benchmarks.reporting import page, tables
from benchmarks.reporting.targets import FRONT_END_TARGET, TARGETS, judge
from benchmarks.reporting.verdicts import MEGABYTE
from benchmarks.workspace import BenchmarkError

MODEL, DEFAULTS, RATE = "some/model", "rollserve-defaults", "tokens_per_second"
# A second of reading, on the machine below.
JOB = {"steps": 10, "weights": 100, "operations": 1, "new_tokens": 200, "peak_bytes": MEGABYTE}
RATES = {"read": 1000, "float32": 1e9, "int16": 1e9, "int8": 1e9}


def results_of(*measured, file=None):
    """Each is a task, a contender, and the figures' values by round."""
    results = RunRecords(file=file)
    results.add(MachineRecord("Some CPU", cores=2, cache_bytes=100))
    results.add(ModelRecord(MODEL, 1000 * MEGABYTE, has_targets=True))
    results.add(Sample("", "limits", "machine", 1, RATES))
    for task, contender, figures in measured:
        for number, values in enumerate(zip(*figures.values(), strict=True), start=1):
            own = dict(zip(figures, values, strict=True))
            results.add(Sample("" if task == "front end" else MODEL, task, contender, number, JOB | own))
    return results


def against(task, over, under, figure):
    return lambda value: [(task, over, {figure: [1, value, 9000]}), (task, under, {figure: [100] * 3})]


def against_peers(task):
    slower = (task, "openvino", {RATE: [50, 60, 999]})
    return lambda value: [*against(task, "rollserve", "llama.cpp", RATE)(value), slower]


def long_prompt(name):
    usual = dict.fromkeys(("longest_gap", "gap_before", "beside", "alone"), (100,))
    return lambda value: [("long prompt", DEFAULTS, usual | {name: [value]})]


def memory(value):
    return [("memory", DEFAULTS, {"peak_bytes": [value * MEGABYTE], "cache_bytes": [50 * MEGABYTE]})]


# For each target in turn: its samples, a value that just meets it, and one that just misses.
CASES = [
    (against_peers("single"), 100, 99),
    (against_peers("mixed"), 130, 129),
    (against_peers("prefix"), 400, 399),
    (against("editing", DEFAULTS, "rollserve", RATE), 150, 149),
    (against("chat", DEFAULTS, "rollserve", "per_token_p50"), 103, 104),
    (against("single", "rollserve-int8", "rollserve", RATE), 130, 129),
    (against("mixed", "rollserve-int8", "rollserve", RATE), 120, 119),
    (against("perplexity", "rollserve-int8", "rollserve", "perplexity"), 102, 103),
    (long_prompt("longest_gap"), 500, 501),
    (long_prompt("beside"), 200, 201),
    (against("sampling", "sampled", "greedy", "step"), 107, 108),
    (memory, 1650, 1651),
    (lambda value: [("load", "rollserve", {"peak_bytes": [1, value * MEGABYTE, 1]})], 1800, 1801),
    (against("start", DEFAULTS, "script", "seconds"), 150, 151),
    (against("front end", "rollserve", "bare route", RATE), 80, 79),
]


@pytest.mark.parametrize(("target", "case"), list(zip([*TARGETS, FRONT_END_TARGET], CASES, strict=True)))
def test_each_target_is_judged_at_its_edge(target, case):
    samples, *values = case
    verdicts = [[one.met for one in judge(results_of(*samples(value))) if one.target is target] for value in values]
    assert verdicts == [[True], [False]]


def test_pairs_cancel_a_drift_that_medians_would_not():
    steps = [("sampling", "sampled", {"step": [10, 20, 20]}), ("sampling", "greedy", {"step": [10, 10, 20]})]
    assert judge(results_of(*steps))[0].comparison.ratio == 1


def test_peers_alone_get_no_verdict():
    assert judge(results_of(("mixed", "openvino", {RATE: [1]}), ("mixed", "generate", {RATE: [2]}))) == []


def test_a_named_server_can_be_the_fastest_peer():
    rates = {"rollserve": 90, "openvino": 10, "peer:theirs": 100}
    results = results_of(*(("single", name, {RATE: [rate]}) for name, rate in rates.items()))
    assert [verdict.comparison.ratio for verdict in judge(results)] == [0.9]
    assert "| theirs | **0.90x** |" in tables.render(results)


def test_records_keep_their_names_in_the_file(tmp_path):
    results_of(file=tmp_path / "run.jsonl")
    lines = (tmp_path / "run.jsonl").read_text().splitlines()
    assert [json.loads(line)["kind"] for line in lines] == ["Machine", "Model", "Sample"]


def test_the_page_is_made_again_from_the_records_and_only_the_results_change(tmp_path):
    manual, file = tmp_path / "performance.md", tmp_path / "run.jsonl"
    manual.write_text(f"Before.\n{page.START}\nstale\n{page.END}\nAfter.\n")
    results = results_of(("mixed", "rollserve", {RATE: [10, 20, 30]}), ("mixed", "openvino", {RATE: [40]}), file=file)
    log = "convert failed. The end of /home/me/x.log:\nValueError: /home/me/model is a|b\nbye"
    results.add(Failure(MODEL, "speed", "llama.cpp", log))
    for _ in range(2):
        missed = CliRunner().invoke(main, ["--render", file, "--docs", tmp_path], catch_exceptions=False)
        assert missed.exit_code == 1
    text = manual.read_text()
    assert text.startswith(f"Before.\n{page.START}\n")
    assert text.endswith(f"\n{tables.render(results)}\n\n{page.END}\nAfter.\n")
    assert "stale" not in text
    parts = ("20 (10-30), 10%", "Some CPU", "**missed**: 0.50x", "`convert failed. ValueError: model is a/b`")
    assert [text.count(part) for part in parts] == [1, 1, 1, 1]
    assert (tmp_path / "performance.png").read_bytes().startswith(b"\x89PNG")


def test_a_part_that_is_run_again_replaces_its_failure(tmp_path):
    files = [tmp_path / "first.jsonl", tmp_path / "second.jsonl"]
    first = results_of(("start", DEFAULTS, {"seconds": [9]}), ("mixed", "rollserve", {RATE: [7]}), file=files[0])
    first.add(Failure(MODEL, "start", "", "it broke"))
    results_of(("start", DEFAULTS, {"seconds": [2]}), file=files[1]).add(Finished(MODEL, "start", 1))
    both = RunRecords.read(files)
    assert (both.all(Failure), both.values(MODEL, "start", DEFAULTS, "seconds")) == ([], [2])
    assert both.median(MODEL, "mixed", "rollserve") == 7
    assert tables.render(both).startswith("2 runs")


@pytest.mark.parametrize("text", ["Prose.", page.START, page.END + page.START])
def test_a_page_without_both_markers_is_refused(tmp_path, text):
    (tmp_path / "performance.md").write_text(text)
    with pytest.raises(BenchmarkError, match="needs"):
        page.check(tmp_path)
