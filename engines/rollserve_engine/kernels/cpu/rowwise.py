"""Kernels that treat each row by itself."""

import math
from collections.abc import Callable

from ..interface import Gate
from .jit import maths
from .jit.code import F32, I32, I64, Pointer, Value, Variable
from .jit.compiler import KernelBody

ROWS_PER_TASK = 8
GATES = {Gate.TANH_GELU: maths.tanh_gelu, Gate.SILU: maths.silu, Gate.SIGMOID: maths.sigmoid}


def row_of(task: KernelBody, name: str, row: Value) -> Pointer:
    return task.pointer(name) + row * task.integer(f"{name}_stride")


def _mean(task: KernelBody, x: Pointer, width: int, term: Callable[[Value], Value]) -> Value:
    lanes = task.target.lanes
    total = Variable(task.floats(0.0, lanes))
    for offset, count in task.each_vector(width, lanes):
        total.set(total + term((x + offset).load(count)).pad(lanes, 0.0))
    return total.reduce(Value.__add__) / float(width)


def norm(task: KernelBody, groups: int, width: int, centred: bool) -> None:
    """RMSNorm; or, centred, LayerNorm."""
    with task.loop(task.start, task.stop) as row, task.loop(0, groups) as group:
        x, out = (row_of(task, name, row) + group * width for name in ("x", "out"))
        centre = _mean(task, x, width, lambda values: values) if centred else 0.0
        variance = _mean(task, x, width, lambda values: (values - centre) * (values - centre))
        scale = 1.0 / task.call("llvm.sqrt.f32", F32, (variance + task.real("epsilon")).node)
        for offset, count in task.each_vector(width, task.target.lanes):
            values = ((x + offset).load(count) - centre) * scale * (task.pointer("weight") + offset).load(count)
            (out + offset).store(values + (task.pointer("bias") + offset).load(count) if centred else values)


def rotate(task: KernelBody, heads: int, width: int, half: int) -> None:
    with task.loop(task.start, task.stop) as row, task.loop(0, heads) as head:
        x = row_of(task, "x", row) + head * width
        for offset, count in task.each_vector(half, task.target.lanes):
            cos, sin = ((task.pointer(name) + (row * half + offset)).load(count) for name in ("cos", "sin"))
            low, high = (x + offset).load(count), (x + offset + half).load(count)
            (x + offset).store(low * cos - high * sin)
            (x + offset + half).store(high * cos + low * sin)


def gelu(task: KernelBody, width: int, exact: bool) -> None:
    function = maths.exact_gelu if exact else maths.tanh_gelu
    with task.loop(task.start, task.stop) as row:
        x, out = row_of(task, "x", row), row_of(task, "out", row)
        for offset, count in task.each_vector(width, task.target.lanes):
            (out + offset).store(function((x + offset).load(count)))


def gate(task: KernelBody, width: int) -> None:
    with task.loop(task.start, task.stop) as row:
        x, out = row_of(task, "x", row), row_of(task, "out", row)
        for offset, count in task.each_vector(width, task.target.lanes):
            (out + offset).store(maths.silu((x + offset).load(count)) * (x + width + offset).load(count))


def gated(task: KernelBody, width: int, function: Gate, one_gate: bool) -> None:
    with task.loop(task.start, task.stop) as row:
        gates, x, out = (row_of(task, name, row) for name in ("gate", "x", "out"))
        for offset, count in task.each_vector(width, task.target.lanes):
            own = gates[0] if one_gate else (gates + offset).load(count)
            (out + offset).store(GATES[function](own) * (x + offset).load(count))


def clamped_swiglu(task: KernelBody, width: int) -> None:
    alpha, limit = task.real("alpha"), task.real("limit")
    with task.loop(task.start, task.stop) as row:
        x, out = row_of(task, "x", row), row_of(task, "out", row)
        for offset, count in task.each_vector(width, task.target.lanes):
            pairs = (x + offset * 2).load(2 * count).at_most(limit)
            gates, values = pairs.every_other(0), pairs.every_other(1).at_least(0.0 - limit)
            (out + offset).store(gates / (maths.exp(0.0 - gates * alpha) + 1.0) * (values + 1.0))


def add(task: KernelBody, width: int) -> None:
    with task.loop(task.start, task.stop) as row:
        x, out = row_of(task, "x", row), row_of(task, "out", row)
        for offset, count in task.each_vector(width, task.target.lanes):
            (out + offset).store(((out + offset).load(count) + (x + offset).load(count)) * task.real("scale"))


def softcap(task: KernelBody, width: int) -> None:
    with task.loop(task.start, task.stop) as row:
        x, cap = row_of(task, "x", row), task.real("cap")
        for offset, count in task.each_vector(width, task.target.lanes):
            (x + offset).store(maths.tanh((x + offset).load(count) / cap) * cap)


def gather(task: KernelBody, width: int) -> None:
    with task.loop(task.start, task.stop) as row:
        x, out, columns = row_of(task, "x", row), row_of(task, "out", row), task.pointer("columns", I32)
        with task.loop(0, width) as index:
            out[index] = x[columns[index]]


def argmax_with_logprob(task: KernelBody, width: int) -> None:
    """Each row's argmax (the first, among equals), and the sum of exp(logit - max)."""
    lanes = task.target.lanes
    with task.loop(task.start, task.stop) as row:
        logits = task.pointer("logits") + row * task.integer("stride")
        highest = Variable(task.floats(-math.inf, lanes))
        for offset, count in task.each_vector(width, lanes):
            highest.set(highest.at_least((logits + offset).load(count).pad(lanes, -math.inf)))
        best = highest.reduce(Value.at_least)
        total, first = Variable(task.floats(0.0, lanes)), Variable(task.value(width - 1, I32).broadcast(lanes))
        for offset, count in task.each_vector(width, lanes):
            values = (logits + offset).load(count).pad(lanes, -math.inf)
            total.set(total + maths.exp(values - best))
            ids = task.iota(lanes) + task.value(offset).convert("trunc", I32)
            first.set(first.at_most(ids).where(values.equals(best), first))
        task.pointer("tokens", I64)[row] = first.reduce(Value.at_most).convert("sext", I64)
        task.pointer("totals")[row] = total.reduce(Value.__add__)
