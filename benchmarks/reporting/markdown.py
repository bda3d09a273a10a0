"""What the tables are made of."""

import statistics
from collections.abc import Sequence
from pathlib import PurePath

from benchmarks import roofline
from benchmarks.records import RunRecords
from benchmarks.reporting.verdicts import MEGABYTE

Row = Sequence[str]


def short_name(model: str) -> str:
    return PurePath(model).name.removesuffix("-Instruct")


def rate_cell(
    results: RunRecords, model: str, task: str, contender: str, *, decimals: int = 0, spread: bool = False
) -> str:
    """The median, perhaps with the range, and its share of the limit."""
    samples = results.samples(model, task, contender)
    if not samples:
        return ""
    rates = [sample.figures["tokens_per_second"] for sample in samples]
    text = f"{statistics.median(rates):.{decimals}f}"
    if spread and len(rates) > 1:
        text += f" ({min(rates):.{decimals}f}-{max(rates):.{decimals}f})"
    limits = [roofline.max_tokens_per_second(results, sample) for sample in samples]
    shares = [rate / limit for rate, limit in zip(rates, limits, strict=True) if limit]
    return f"{text}, {statistics.median(shares):.0%}" if shares else text


def table(title: str, header: Row, rows: Sequence[Row], note: str = "", *, padded: bool = True) -> str:
    """Padded, so that it reads as well in a terminal."""
    if not rows:
        return ""
    widths = [max(3, *map(len, column)) if padded else 3 for column in zip(header, *rows, strict=True)]
    lines = [header, ["-" * width for width in widths], *rows]
    body = "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)
    return "\n\n".join(filter(None, [f"### {title}", body, note]))


def megabytes(size: float) -> str:
    return f"{size / MEGABYTE:.0f}"
