"""The throughput chart: a row for each model with targets, a panel for each workload, a bar for each contender."""

import statistics
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.contenders.registry import INT8, OURS, labels
from benchmarks.records import RunRecords
from benchmarks.reporting.tables import short_name
from rollserve.client.workloads import WORKLOADS

_COLOURS = {OURS: "#1f6fb2", INT8: "#8fbbe0"}
_PEER_COLOUR = "#aab2ba"


def draw(results: RunRecords, path: Path) -> bool:
    """False if there is nothing to draw."""
    timed = {
        (model.name, workload, name)
        for model in results.models
        for workload in WORKLOADS
        for name in labels(results)
        if model.has_targets and results.samples(model.name, workload, name)
    }
    models = [model.name for model in results.models if any(model.name == one[0] for one in timed)]
    workloads = [workload for workload in WORKLOADS if any(workload == one[1] for one in timed)]
    if not timed:
        return False
    figure = Figure(figsize=(max(2 + 3 * len(workloads), 7.5), 0.8 + 2.1 * len(models)), layout="constrained")
    rows = figure.subplots(len(models), len(workloads), sharey="row", squeeze=False)
    for row, model in zip(rows, models, strict=True):
        names = [name for name in labels(results) if any((model, workload, name) in timed for workload in workloads)]
        for axes, workload in zip(row, workloads, strict=True):
            _draw_panel(axes, results, model, workload, names)
    figure.suptitle(f"{results.machine.cores} cores of an {results.machine.cpu}", fontsize="medium")
    figure.supxlabel("Output tokens/s: the median and the range of the rounds. Scales differ.", fontsize="medium")
    figure.savefig(path, dpi=120)
    return True


def _draw_panel(axes: Axes, results: RunRecords, model: str, workload: str, names: list[str]) -> None:
    for place, name in enumerate(names):
        if rates := results.values(model, workload, name, "tokens_per_second"):
            rate = statistics.median(rates)
            spread = [[rate - min(rates)], [max(rates) - rate]] if len(rates) > 1 else None
            bar = axes.barh(place, rate, xerr=spread, color=_COLOURS.get(name, _PEER_COLOUR), capsize=3)
            axes.bar_label(bar, [f"{rate:.0f}"], padding=4)
    axes.set_yticks(range(len(names)), [labels(results)[name] for name in names])
    axes.set_ylim(len(names) - 0.4, -0.6)  # The first contender belongs at the top.
    axes.set_title(f"{short_name(model)}, {workload}", fontsize="medium")
    axes.margins(x=0.18)
    axes.tick_params(axis="y", length=0)
    axes.spines[["top", "right"]].set_visible(False)
