"""The four targets for speed, and the steps that measure them."""

import json
import math
import shutil
from collections.abc import Callable
from typing import NamedTuple

from tests.gpu.check.checks import Outcome
from tests.gpu.check.machine import GIB
from tests.gpu.check.processes import OUT_OF_TIME, run_module

SHAPE, SMALL_SHAPE, REHEARSED_SHAPE = "Llama-3-8B", "Llama-3.2-1B", "tiny"
CARDS = ("H100", "H200")
ROOM = 30 * GIB  # that the large shape needs, on the card and on the disk
WRITING = "checkpoints"
SPARE_STEP = "default"  # No verdict depends on it, so it gets only the time that is left.
STEPS = ("limits", "16-bit", "generate", "4-bit", SPARE_STEP)


class Target(NamedTuple):
    what: str
    lowest: float
    form: str
    figure: Callable[[dict], float]


TARGETS = [
    Target(
        "One stream reads the 16-bit weights, against the card's bandwidth",
        0.7,
        "{:.1%}",
        lambda of: of["16-bit stream"] * of["bytes for a token"] / of["bandwidth"],
    ),
    Target("One stream at 4 bits, against 16", 1.8, "{:.2f}x", lambda of: of["4-bit stream"] / of["16-bit stream"]),
    Target(
        "64 clients, against `generate()` in static batches",
        5,
        "{:.2f}x",
        lambda of: of["16-bit crowd"] / of["generate() crowd"],
    ),
    Target(
        "Prompts, against the card's matrix rate",
        0.5,
        "{:.1%}",
        lambda of: of["16-bit prompts"] * of["operations for a prompt token"] / of["matrix rate"],
    ),
]


def choose_shape(cards, scratch):
    if not cards:
        return REHEARSED_SHAPE
    return SHAPE if min(cards[0].memory, shutil.disk_usage(scratch).free) >= ROOM else SMALL_SHAPE


def measure(step, shape, scratch, logs, deadline):
    ending = run_module(["benchmarks.gpu.figures", step, shape, scratch], logs / f"measure-{step}.log", deadline)
    if ending.status is None:
        return Outcome(step, "skipped" if step == SPARE_STEP else "not run", OUT_OF_TIME)
    return Outcome.of_failure(step, ending.tail) if ending.status else Outcome(step, "passed")


def read_figures(scratch):
    file = scratch / "figures.jsonl"
    return dict(map(json.loads, file.read_text().splitlines())) if file.exists() else {}


def judge(target, figures, cards, shape):
    """The figure as it is shown, and the verdict."""
    try:
        figure = target.figure(figures)
    except KeyError:
        return "", "not measured"
    if not (cards and math.isfinite(figure)):
        return "", "not measured: only rehearsed, on a CPU"
    if shape != SHAPE or not any(name in cards[0].name for name in CARDS):
        return target.form.format(figure), f"none: the target is for {SHAPE} on an {' or '.join(CARDS)}"
    return target.form.format(figure), "met" if figure >= target.lowest else "MISSED"
