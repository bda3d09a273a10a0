"""Verdicts and the performance page, from invented results."""

from pathlib import Path

import pytest

from benchmarks import docs_page, report
from benchmarks.contenders.base import Description
from benchmarks.errors import BenchmarkError
from benchmarks.results import Load, Results, Timing
from benchmarks.stats import Speed
from benchmarks.targets import MEGABYTE, judge


def results_of(workload: str, rates: dict[str, list[float]], first_load_mb: int = 500) -> Results:
    results = Results("some/model", 1000 * MEGABYTE, "Some CPU", cores=2)
    for contender, by_round in rates.items():
        for number, rate in enumerate(by_round, start=1):
            load_bytes = (first_load_mb if number == 1 else 100) * MEGABYTE
            results.loads.append(Load(number, contender, Description("1.2.3", "plain"), 1.0, load_bytes))
            results.timings.append(Timing(number, contender, workload, Speed(rate, 1, 2, 0.1, 0.2), MEGABYTE, 0.0))
    return results


@pytest.mark.parametrize(("workload", "least"), [("single", 75), ("mixed", 90), ("prefix", 250)])
@pytest.mark.parametrize(("shortfall", "met"), [(0, True), (1, False)])
def test_speed_is_judged_on_medians_against_the_fastest_peer(
    workload: str, least: int, shortfall: int, met: bool
) -> None:
    ours = least - shortfall
    rates: dict[str, list[float]] = {"rollserve": [1, ours, 900], "openvino": [50, 60, 999], "llama.cpp": [100] * 3}
    verdict = judge(results_of(workload, rates))[0]
    assert (verdict.ratio, verdict.met) == (ours / 100, met)
    assert "llama.cpp" in verdict.measured


@pytest.mark.parametrize(("peak_mb", "met"), [(1799, True), (1800, False)])
def test_load_memory_is_judged_on_the_worst_round(peak_mb: int, met: bool) -> None:
    (verdict,) = judge(results_of("mixed", {"rollserve": [1, 1, 1]}, first_load_mb=peak_mb))
    assert verdict.met is met


def test_peers_alone_get_no_verdict() -> None:
    assert judge(results_of("mixed", {"openvino": [1], "generate": [2]})) == []


def test_publishing_replaces_only_the_results(tmp_path: Path) -> None:
    page = tmp_path / "performance.md"
    page.write_text(f"Before.\n{docs_page.START}\nstale\n{docs_page.END}\nAfter.\n")
    results = results_of("mixed", {"rollserve": [10, 20, 30], "openvino": [40, 40, 40]})
    for _ in range(2):
        docs_page.publish(tmp_path, results, report.render(results, judge(results)))
    text = page.read_text()
    assert text.startswith(f"Before.\n{docs_page.START}\n")
    assert text.endswith(f"\n{docs_page.END}\nAfter.\n")
    assert "stale" not in text
    assert [text.count(part) for part in ("20 (10-30)", "Some CPU", "0.50x", "**missed**")] == [1, 1, 1, 1]
    assert (tmp_path / "performance.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("text", ["Prose.", docs_page.START, docs_page.END + docs_page.START])
def test_a_page_without_both_markers_is_refused(tmp_path: Path, text: str) -> None:
    (tmp_path / "performance.md").write_text(text)
    with pytest.raises(BenchmarkError, match="needs"):
        docs_page.check(tmp_path)
