"""The throughput chart: a row for each model, 4 bits first, a panel for each workload, a bar for each contender."""

import statistics
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.contenders import four_bit
from benchmarks.contenders.registry import INT8, is_peer, labels
from benchmarks.records import RunRecords
from benchmarks.reporting.markdown import short_name
from rollserve.client.workloads import WORKLOADS

_OUR_COLOUR, _INT8_COLOUR, _PEER_COLOUR = "#1f6fb2", "#8fbbe0", "#aab2ba"
_CAPTION = "Tokens/s (prompt tokens on prefill): the median and the range of the rounds. Scales differ."


class _Row(NamedTuple):
    title: str
    model: str
    labels: dict[str, str]
    workloads: list[str]


def draw(results: RunRecords, path: Path) -> bool:
    """False if there is nothing to draw."""
    rows = [_row(results, model.name, "4 bits", four_bit.LABELS, four_bit.WORKLOADS) for model in results.models]
    rows += [
        _row(results, one.name, "16 bits", labels(results), WORKLOADS) for one in results.models if one.has_targets
    ]
    if not (rows := [row for row in rows if row.labels]):
        return False
    heights = [0.9 + 0.22 * len(row.labels) for row in rows]
    width = max(2.5 + 2.2 * max(len(row.workloads) for row in rows), 7.5)
    figure = Figure(figsize=(width, 0.8 + sum(heights)), layout="constrained")
    for row, place in zip(rows, figure.add_gridspec(len(rows), height_ratios=heights), strict=True):  # type: ignore[call-overload]
        strip = figure.add_subfigure(place)
        strip.suptitle(row.title, fontsize="medium", fontweight="bold")
        (panels,) = strip.subplots(1, len(row.workloads), sharey=True, squeeze=False)
        for axes, workload in zip(panels, row.workloads, strict=True):
            _draw_panel(axes, results, row, workload)
    figure.suptitle(f"{results.machine.cores} cores of an {results.machine.cpu}", fontsize="medium")
    figure.supxlabel(_CAPTION, fontsize="medium")
    figure.savefig(path, dpi=120)
    return True


def _row(results: RunRecords, model: str, bits: str, names: Mapping[str, str], workloads: Collection[str]) -> _Row:
    """With only the contenders and the workloads that were timed."""
    timed = [(workload, name) for workload in workloads for name in names if results.samples(model, workload, name)]
    shown = {name: label for name, label in names.items() if any(name == one for _, one in timed)}
    return _Row(f"{short_name(model)} at {bits}", model, shown, list(dict(timed)))


def _draw_panel(axes: Axes, results: RunRecords, row: _Row, workload: str) -> None:
    for place, name in enumerate(row.labels):
        if rates := results.values(row.model, workload, name, "tokens_per_second"):
            rate = statistics.median(rates)
            spread = [[rate - min(rates)], [max(rates) - rate]] if len(rates) > 1 else None
            colour = _PEER_COLOUR if is_peer(name) else _INT8_COLOUR if name == INT8 else _OUR_COLOUR
            bar = axes.barh(place, rate, xerr=spread, color=colour, capsize=3)
            axes.bar_label(bar, [f"{rate:.0f}"], padding=4)
    axes.set_yticks(range(len(row.labels)), list(row.labels.values()))
    axes.set_ylim(len(row.labels) - 0.4, -0.6)  # The first contender belongs at the top.
    axes.set_title(workload, fontsize="medium")
    axes.margins(x=0.22)
    axes.tick_params(axis="y", length=0)
    axes.spines[["top", "right"]].set_visible(False)
