"""The throughput chart: a panel for each workload, a bar for each contender."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.contenders.roster import LABELS, OURS
from benchmarks.results import Results

_OUR_COLOUR = "#1f6fb2"
_PEER_COLOUR = "#aab2ba"


def draw(results: Results, path: Path) -> None:
    panels = len(results.workloads)
    figure = Figure(figsize=(max(1.5 + 3 * panels, 7.5), 3.2), layout="constrained")
    for axes, workload in zip(
        figure.subplots(1, panels, sharey=True, squeeze=False)[0], results.workloads, strict=True
    ):
        _draw_panel(axes, results, workload)
    figure.suptitle(f"{results.model}\n{results.cores} cores of {results.cpu}", fontsize="medium")
    figure.supxlabel(f"Output tokens/s: median and range, rounds: {results.rounds}. Scales differ.", fontsize="medium")
    figure.savefig(path, dpi=120)


def _draw_panel(axes: Axes, results: Results, workload: str) -> None:
    # Bars stack upwards, and the first contender belongs at the top.
    for contender in reversed(results.contenders):
        label, rate = LABELS[contender], results.speed(contender, workload).tokens_per_second
        slowest, fastest = results.throughput_range(contender, workload)
        colour = _OUR_COLOUR if contender == OURS else _PEER_COLOUR
        bar = axes.barh(label, rate, xerr=[[rate - slowest], [fastest - rate]], color=colour, capsize=3)
        axes.bar_label(bar, [f"{rate:.0f}"], padding=4)
    axes.set_title(workload)
    axes.margins(x=0.18)
    axes.tick_params(axis="y", length=0)
    axes.spines[["top", "right"]].set_visible(False)
