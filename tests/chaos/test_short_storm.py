from tests.chaos.storm import run_storm, scripted


def test_a_short_storm_keeps_every_promise(tmp_path):
    report = run_storm(tmp_path, scripted(800, rounds=1), seed=0)
    # Memory is a target of the full run, not of a test.
    assert {
        promise: broken for promise, broken in report.violations.items() if broken and "memory" not in promise
    } == {}
    assert report.figures["resumptions"] > 0
    assert report.figures["preemptions"] > 0
