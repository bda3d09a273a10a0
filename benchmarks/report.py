"""The results as Markdown tables, padded so that they read as well in a terminal."""

import statistics
from collections.abc import Sequence

from benchmarks.contenders.roster import LABELS
from benchmarks.results import Results
from benchmarks.targets import MEGABYTE, Verdict


def render(results: Results, verdicts: Sequence[Verdict]) -> str:
    sections = [_setting(results), _speed_table(results), _memory_table(results), _contender_table(results)]
    if verdicts:
        sections.append(_target_table(verdicts))
    return "\n\n".join(sections)


def _setting(results: Results) -> str:
    return (
        f"Model: {results.model}, {_megabytes(results.weight_bytes)} MB of weights. "
        f"CPU: {results.cpu}, {results.cores} cores.\n"
        f"Rounds: {results.rounds}, with the contenders alternated. Speeds and times are medians over the rounds.\n"
        "Memory is the resident set summed over a contender's processes, in its worst round.\n"
        "A load lasts from launching the process until it has made one token."
    )


def _speed_table(results: Results) -> str:
    header = ["Workload", "Contender", "Output tokens/s (range)", "First token, ms: p50 / p95", "Gap, ms: p50 / p99"]
    rows = [_speed_row(results, name, workload) for workload in results.workloads for name in results.contenders]
    return _table("Speed", header, rows)


def _speed_row(results: Results, contender: str, workload: str) -> list[str]:
    speed = results.speed(contender, workload)
    slowest, fastest = results.throughput_range(contender, workload)
    return [
        workload,
        LABELS[contender],
        f"{speed.tokens_per_second:.0f} ({slowest:.0f}-{fastest:.0f})",
        f"{speed.first_token_median * 1000:.0f} / {speed.first_token_p95 * 1000:.0f}",
        f"{speed.gap_median * 1000:.1f} / {speed.gap_p99 * 1000:.1f}",
    ]


def _memory_table(results: Results) -> str:
    header = ["Contender", "Load, s", "Load, MB", *(f"{workload}, MB" for workload in results.workloads)]
    rows = [
        [
            LABELS[contender],
            f"{statistics.median(load.seconds for load in results.loads_of(contender)):.1f}",
            _megabytes(results.load_peak_bytes(contender)),
            *(_megabytes(results.workload_peak_bytes(contender, workload)) for workload in results.workloads),
        ]
        for contender in results.contenders
    ]
    return _table("Load time and peak memory", header, rows)


def _contender_table(results: Results) -> str:
    descriptions = {load.contender: load.description for load in results.loads}
    rows = [[LABELS[name], described.version, described.settings] for name, described in descriptions.items()]
    # Padding to the longest settings would make every row wrap.
    return _table("Contenders", ["Contender", "Version", "Settings"], rows, padded=False)


def _target_table(verdicts: Sequence[Verdict]) -> str:
    rows = [
        [verdict.target, verdict.measured, f"{verdict.ratio:.2f}x", "met" if verdict.met else "**missed**"]
        for verdict in verdicts
    ]
    return _table("Targets", ["Target", "Measured", "Ratio", "Verdict"], rows)


def _table(title: str, header: list[str], rows: list[list[str]], *, padded: bool = True) -> str:
    widths = [max(map(len, column)) if padded else 3 for column in zip(header, *rows, strict=True)]
    lines = [header, ["-" * width for width in widths], *rows]
    body = ("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)
    return "\n".join([f"### {title}", "", *body])


def _megabytes(size: int) -> str:
    return f"{size / MEGABYTE:.0f}"
