"""Kernels that treat each row by itself."""

import math

from . import maths
from .code import F32, I32, I64, Value, Variable
from .compiler import Task


def rms_norm(task: Task, groups: int, width: int) -> None:
    lanes = task.target.lanes
    weight = task.pointer("weight")
    with task.loop(task.start, task.stop) as row, task.loop(0, groups) as group:
        x = task.pointer("x") + (row * task.integer("x_stride") + group * width)
        out = task.pointer("out") + (row * task.integer("out_stride") + group * width)
        squares = Variable(task.floats(0.0, lanes))
        for offset, count in task.each_vector(width, lanes):
            values = (x + offset).load(count).pad(lanes, 0.0)
            squares.set(values.times_plus(values, squares))
        mean = squares.fold(Value.__add__) / float(width) + task.real("epsilon")
        scale = 1.0 / task.call("llvm.sqrt.f32", F32, mean.node)
        for offset, count in task.each_vector(width, lanes):
            (out + offset).store((x + offset).load(count) * scale * (weight + offset).load(count))


def rotate(task: Task, heads: int, width: int) -> None:
    half = width // 2
    with task.loop(task.start, task.stop) as row, task.loop(0, heads) as head:
        x = task.pointer("x") + (row * task.integer("x_stride") + head * width)
        for offset, count in task.each_vector(half, task.target.lanes):
            cos, sin = ((task.pointer(name) + (row * half + offset)).load(count) for name in ("cos", "sin"))
            low, high = (x + offset).load(count), (x + offset + half).load(count)
            (x + offset).store(low * cos - high * sin)
            (x + offset + half).store(high * cos + low * sin)


def gelu(task: Task, width: int) -> None:
    with task.loop(task.start, task.stop) as row:
        x, out = (task.pointer(name) + row * width for name in ("x", "out"))
        for offset, count in task.each_vector(width, task.target.lanes):
            (out + offset).store(maths.gelu((x + offset).load(count)))


def summarize(task: Task, width: int) -> None:
    """The first best token of each row, and the sum of exp(logit - best)."""
    lanes = task.target.lanes
    with task.loop(task.start, task.stop) as row:
        logits = task.pointer("logits") + row * task.integer("stride")
        highest = Variable(task.floats(-math.inf, lanes))
        for offset, count in task.each_vector(width, lanes):
            highest.set(highest.at_least((logits + offset).load(count).pad(lanes, -math.inf)))
        best = highest.fold(Value.at_least)
        total, first = Variable(task.floats(0.0, lanes)), Variable(task.value(width - 1, I32).widen(lanes))
        for offset, count in task.each_vector(width, lanes):
            values = (logits + offset).load(count).pad(lanes, -math.inf)
            total.set(total + maths.exp(values - best))
            ids = task.iota(lanes) + task.value(offset).convert("trunc", I32)
            first.set(first.at_most(ids).where(values.equals(best), first))
        task.pointer("tokens", I64)[row] = first.fold(Value.at_most).convert("sext", I64)
        task.pointer("totals")[row] = total.fold(Value.__add__)
