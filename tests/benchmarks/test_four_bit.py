"""The parts at 4 bits: who is compared with whom, what is timed, and the verdicts."""

import math

import numpy
import pytest
from click.testing import CliRunner

from benchmarks import __main__ as command
from benchmarks import roofline
from benchmarks.contenders.four_bit import ENTRIES
from benchmarks.parts.four_bit.divergence import compare
from benchmarks.parts.four_bit.speed import competitive_peers
from benchmarks.records import ModelRecord
from benchmarks.reporting import four_bit, page, tables
from benchmarks.reporting.targets import judge
from benchmarks.reporting.verdicts import MEGABYTE
from tests.benchmarks.test_reporting import MODEL, RATE, against, results_of

KL = "KL divergence"


def race(workload, ours, file):
    """llama.cpp is faster still on the other file, which must not count."""
    other = "llama.cpp-Q4_K_M" if file == "Q4_0" else "llama.cpp-Q4_0"
    rest = [(workload, other, {RATE: [999]}), (workload, "openvino-int4", {RATE: [50]})]
    return lambda value: [*against(workload, ours, f"llama.cpp-{file}", RATE)(value), *rest]


def load(name):
    weights = (KL, name, {"weight_bytes": [1000 * MEGABYTE]})
    return lambda value: [("load", name, {"peak_bytes": [value * MEGABYTE]}), weights]


# For each target in turn: its samples, a value that just meets it, and one that just misses.
CASES = [
    *(
        (race(workload, f"rollserve-{file}", file), goal, goal - 1)
        for workload, goal in (("single", 130), ("mixed", 160), ("prefill", 180))
        for file in ("Q4_0", "Q4_K_M")
    ),
    (race("long-context", "rollserve-Q4_0-int8-cache", "Q4_0"), 150, 149),
    *(
        (against(workload, f"rollserve-{weights}", "rollserve-Q4_0", RATE), 90, 89)
        for weights in ("AWQ", "GPTQ")
        for workload in ("single", "prefill")
    ),
    (against(KL, "rollserve-Q4_0", "llama.cpp-Q4_0", "divergence"), 105, 106),
    (against(KL, "rollserve-Q4_K_M", "llama.cpp-Q4_K_M", "divergence"), 105, 106),
    (against(KL, "rollserve-int4", "llama.cpp-Q4_K_M", "divergence"), 100, 101),
    (against(KL, "rollserve-int4", "llama.cpp-Q4_K_M", "weight_bytes"), 100, 101),
    (load("rollserve-Q4_K_M"), 1750, 1751),
    (load("rollserve-int4"), 1750, 1751),
]


@pytest.mark.parametrize(("target", "case"), list(zip(four_bit.TARGETS, CASES, strict=True)))
def test_each_target_is_judged_at_its_edge(target, case):
    samples, *values = case
    verdicts = [[one.met for one in judge(results_of(*samples(value))) if one.target is target] for value in values]
    assert verdicts == [[True], [False]]


@pytest.mark.parametrize(
    ("rates", "left"),
    [
        ({"llama.cpp-Q4_0": 100, "llama.cpp-Q4_K_M": 50, "openvino-int4": 30}, ["llama.cpp-Q4_0", "llama.cpp-Q4_K_M"]),
        ({"llama.cpp-Q4_0": 100, "llama.cpp-Q4_K_M": 40, "openvino-int4": 60}, ["llama.cpp-Q4_0", "openvino-int4"]),
        ({"llama.cpp-Q4_0": 90, "llama.cpp-Q4_0-q8_0-keys": 100}, ["llama.cpp-Q4_0-q8_0-keys"]),
    ],
)
def test_a_peer_goes_on_if_it_may_be_the_fastest_on_either_file(rates, left):
    assert competitive_peers(rates) == left


def test_divergence_is_from_the_reference_and_ignores_a_shift_of_the_logits():
    reference = numpy.log(numpy.array([[[0.75, 0.25], [0.6, 0.4]]], "float32"))
    logits = numpy.log(numpy.array([[[0.4, 0.6], [0.6, 0.4]]], "float32")) + 5
    first = 0.75 * math.log(0.75 / 0.4) + 0.25 * math.log(0.25 / 0.6)
    assert compare(reference, logits) == pytest.approx({"divergence": first / 2, "same_best": 0.5, "tokens": 2}, 1e-4)


@pytest.mark.parametrize(("step_bytes", "limit"), [(150, 4000), (100, 8000)])
def test_the_limit_takes_the_stored_bytes_int8_arithmetic_and_the_tokens_that_were_timed(step_bytes, limit):
    job = {"step_bytes": [step_bytes], "timed_tokens": [2000], "operations": [1e9]}
    results = results_of(("prefill", "rollserve-Q4_0", job))
    results.samples("", "limits")[0].figures.update(int8=4e9)
    assert roofline.max_tokens_per_second(results, results.samples(MODEL, "prefill")[0]) == limit


def test_the_page_leads_with_4_bits_and_keeps_the_two_precisions_apart(tmp_path):
    rates = {"rollserve": 10, "llama.cpp": 5, "rollserve-Q4_0": 30, "openvino-int4": 20}
    results = results_of(*(("single", name, {RATE: [rate]}) for name, rate in rates.items()))
    results.add(ModelRecord(MODEL, 1, has_targets=False))
    assert [verdict.comparison.ratio for verdict in judge(results)] == [1.5, 2]
    text = tables.render(results)
    assert text.index("| OpenVINO GenAI, int4 | **1.50x** |") < text.index("| llama.cpp | **2.00x** |")
    page.publish(tmp_path, results, text)
    assert (tmp_path / "performance.png").exists()


def test_the_quick_form_takes_other_options_and_leaves_the_docs_alone(tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr(command, "run_suite", lambda run, parts, *_: calls.append((run, parts)))
    monkeypatch.setattr(command, "REPOSITORY", tmp_path)
    CliRunner().invoke(command.main, ["--workloads", "single", "--quick"], catch_exceptions=False)
    ((run, parts),) = calls
    assert (parts, run.rounds, [one.name for one in run.workloads]) == (["limits", "4-bit"], 1, ["single"])
    assert {ENTRIES[name].engine for name in run.contenders} == {"rollserve", "llama.cpp", "openvino"}
    assert not (tmp_path / "docs").exists()
