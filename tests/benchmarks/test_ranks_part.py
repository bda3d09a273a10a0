"""How the records of the part `ranks` are judged."""

from benchmarks.parts.ranks import ONE_PROCESS, TWO_RANKS, contender_name, task_name
from benchmarks.records import MachineRecord, ModelRecord, RunRecords, Sample
from benchmarks.reporting import tables
from benchmarks.reporting.targets import judge


def test_speed_has_a_floor_and_weights_a_ceiling():
    measured = [("single", "tokens_per_second", 79), ("mixed", "tokens_per_second", 90), ("weights", "bytes", 56)]
    samples = [
        Sample("org/m", task_name(task), contender_name(kind, "Q4_0"), 1, {figure: value})
        for task, figure, of_ranks in measured
        for kind, value in ((ONE_PROCESS, 100), (TWO_RANKS, of_ranks))
    ]
    results = RunRecords([MachineRecord("CPU", 2, 1), ModelRecord("org/m", 1, has_targets=False), *samples])
    assert [(one.comparison.ratio, one.met) for one in judge(results)] == [(0.79, False), (0.9, True), (0.56, False)]
    assert "met: 0.90x (90.0 / 100.0 tokens/s)" in tables.render(results)
