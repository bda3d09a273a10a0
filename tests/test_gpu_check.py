"""`make gpu-check` itself: what it reports of a failure, a crash, a missing package and a missed target."""

import time

import pytest

from tests.gpu.check import report, targets
from tests.gpu.check.checks import CHECKS, Check, Outcome, run_shard, verdict
from tests.gpu.check.machine import GIB, REPOSITORY, Card

H100 = Card("NVIDIA H100 80GB HBM3", 80 * GIB, "9.0")
FIGURES = {"bandwidth": 3e12, "matrix rate": 8e14, "bytes for a token": 15e9, "operations for a prompt token": 14e9}
FIGURES |= {"16-bit stream": 150, "4-bit stream": 269, "16-bit crowd": 5000, "generate() crowd": 1000}
TESTS = """
import os, pytest
def test_fails(): assert False, "the cause"
def test_passes(): pass
def test_skips(): pytest.skip("needs two GPUs")
def test_lacks(): import absent_package
def test_crashes(): os._exit(1)
def test_is_never_reached(): pass
"""


def test_every_file_of_gpu_tests_is_in_a_check():
    """`make test-slow` runs them only through the checks."""
    files = {str(file.relative_to(REPOSITORY)) for file in (REPOSITORY / "tests/gpu").rglob("test_*.py")}
    assert files <= {word for check in CHECKS for word in check.tests.split()}


@pytest.mark.slow
def test_a_check_goes_on_past_a_failure_and_loses_nothing_to_a_crash(tmp_path):
    (tmp_path / "test_some.py").write_text(TESTS)
    check = Check("Some", str(tmp_path / "test_some.py"))
    outcomes = run_shard(check, 0, 1, tmp_path, time.monotonic() + 300)
    assert [one.kind for one in outcomes] == ["failed", "passed", "skipped", "not run", "failed", "not run"]
    summary, failures = report.render([H100], {check: outcomes}, [], FIGURES, targets.SHAPE, 1)
    assert "| Some | FAILED | 2 failed, 1 not run (its process ended before it), 1 not run (needs the module" in summary
    assert "the cause" in failures
    assert [one.kind for one in run_shard(check, 0, 1, tmp_path, time.monotonic())] == ["not run"]


@pytest.mark.parametrize(
    ("kinds", "has_card", "expected"),
    [
        (["passed"], True, "passed"),
        (["passed"], False, "rehearsed"),
        (["passed", "skipped"], True, "partly run"),
        (["passed", "not run"], False, "partly rehearsed"),
        (["skipped"], True, "not run"),
    ],
)
def test_only_what_ran_whole_on_a_card_has_passed(kinds, has_card, expected):
    assert verdict([Outcome("", kind) for kind in kinds], has_card) == expected


def test_a_target_is_met_only_by_a_figure_from_its_own_card_and_shape():
    def verdicts(cards, shape=targets.SHAPE):
        return [targets.judge(target, FIGURES, cards, shape) for target in targets.TARGETS]

    assert verdicts([H100]) == [("75.0%", "met"), ("1.79x", "MISSED"), ("5.00x", "met"), ("", "not measured")]
    for others in (verdicts([]), verdicts([H100._replace(name="Tesla T4")]), verdicts([H100], targets.SMALL_SHAPE)):
        assert not {"met", "MISSED"} & {said for _, said in others}
