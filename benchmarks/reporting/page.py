"""Put a run's results into the performance page, leaving the prose around them alone."""

from pathlib import Path

from benchmarks.records import RunRecords
from benchmarks.reporting import chart
from benchmarks.workspace import BenchmarkError

START, END = "<!-- results:start -->", "<!-- results:end -->"
_PAGE, _CHART = "performance.md", "performance.png"


def check(folder: Path) -> None:
    """Fail now, and not after the run, if the page has no place for the results."""
    _text_around_results(folder / _PAGE)


def publish(folder: Path, results: RunRecords, report: str) -> None:
    before, after = _text_around_results(folder / _PAGE)
    folder.mkdir(parents=True, exist_ok=True)
    if chart.draw(results, folder / _CHART):
        report = f"![Tokens per second, by model, workload and contender]({_CHART})\n\n{report}"
    (folder / _PAGE).write_text(f"{before}{START}\n\n{report}\n\n{END}{after}", encoding="utf-8")


def _text_around_results(page: Path) -> tuple[str, str]:
    if not page.exists():
        return "# Performance\n\n", "\n"
    before, _, rest = page.read_text(encoding="utf-8").partition(START)
    _, end, after = rest.partition(END)
    if not end:
        raise BenchmarkError(f"{page} needs {START} and, after it, {END}")
    return before, after
