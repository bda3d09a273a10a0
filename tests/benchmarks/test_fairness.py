"""The part `fairness`: how a window is counted, and how its records are judged."""

import pytest

from benchmarks.parts.fairness import PART, rate_between
from benchmarks.records import MachineRecord, ModelRecord, RunRecords, Sample
from benchmarks.reporting import tables
from benchmarks.reporting.targets import judge


@pytest.mark.parametrize(("start", "end"), [(1.1, 4.9), (1.9, 4.1)])
def test_a_window_s_rate_does_not_depend_on_where_it_cuts_the_steps(start, end):
    assert rate_between([float(step) for step in range(8) for _ in range(32)], start, end) == 32


def test_the_targets_are_judged_and_shown():
    first = Sample("org/m", PART, "Q4_0", 0, {"alone": 1, "behind_prompts": 6})
    later = Sample("org/m", PART, "Q4_0", 1, {"alone": 1, "behind": 3, "shared": 95, "undisturbed": 100})
    results = RunRecords([MachineRecord("CPU", 2, 1), ModelRecord("org/m", 1, has_targets=False), first, later])
    assert [(one.comparison.ratio, one.met) for one in judge(results)] == [(3, True), (6, False), (0.95, True)]
    assert "met: 0.95x (95.0 / 100.0 tokens/s)" in tables.render(results)
