import pytest

from tests.chaos.storm import run_storm, scripted
from tests.chaos.tenants import run_tenants


def test_a_short_storm_keeps_every_promise(tmp_path):
    report = run_storm(tmp_path, scripted(800, rounds=1), seed=0)
    # Memory is a target of the full run, not of a test.
    assert {
        promise: broken for promise, broken in report.violations.items() if broken and "memory" not in promise
    } == {}
    assert report.figures["resumptions"] > 0
    assert report.figures["preemptions"] > 0


@pytest.mark.slow
def test_models_that_take_turns_lose_nothing_while_the_front_end_restarts(tmp_path):
    report = run_tenants(tmp_path, 80, 1, seed=0, real=False)
    assert {promise: broken for promise, broken in report.violations.items() if broken} == {}
    assert report.figures["front ends killed"] == report.figures["front ends stopped"] == 1
    assert report.figures["loads"] > 2 * report.figures["loads from a checkpoint"]
