"""The kernel that rounds weights to codes in super-blocks.

Plain rounding spends a group's codes on its extremes. So each lane of a vector tries another range for the group, fits
the scale and the minimum to the codes that it gets, and the lane with the least squared error wins.
"""

from itertools import product
from typing import NamedTuple

from llvmlite import ir

from .....metadata.quantization.scheme import Scheme
from ...jit.code import F32, I8, I16, I32, Pointer, Value, Variable, shaped
from ...jit.compiler import KernelBody
from ...jit.maths import ROUNDING_BIAS, magnitude
from ..quantize import LARGEST_INT8, SMALLEST_SCALE, max_or_nan

TRIES = 16  # on every processor, so that all choose the same codes
import os
REFITS = int(os.environ.get("REFITS", 2))
# In steps of the codes: how far each end of a range is pulled in, or a symmetric range's extreme pushed out.
ENDS = list(product((-0.3, 0.1, 0.5, 0.9), repeat=2))
EXTREMES = [-1.6 + 0.17 * index for index in range(TRIES)]


class Fit(NamedTuple):
    scale: Value
    minimum: Value


def _lanes(task: KernelBody, values: list[float]) -> Value:
    return Value(task, ir.Constant(shaped(F32, TRIES), values))


def _inverse(scale: Value) -> Value:
    return (1.0 / scale).where(magnitude(scale) >= SMALLEST_SCALE, 0.0)


def _steps(scheme: Scheme, x: Value, inverse: Value, minimum: Value) -> Value:
    """The nearest code, less the zero point."""
    lowest = -float(scheme.zero_point or 0)
    steps = ((x - minimum) * inverse).at_least(lowest).at_most(lowest + (1 << scheme.bits) - 1)
    return steps + ROUNDING_BIAS - ROUNDING_BIAS


def _first_fits(task: KernelBody, scheme: Scheme, vectors: list[Value]) -> Fit:
    low, high = vectors[0], vectors[0]
    for vector in vectors[1:]:
        low, high = low.at_most(vector), high.at_least(vector)
    low, high = low.reduce(Value.at_most), high.reduce(Value.at_least)
    if not scheme.minimums:  # The extreme takes the lowest code, since that side has one more.
        extreme = low.where(magnitude(low) > high, high)
        return Fit(extreme / (-float(scheme.zero_point or 0) - _lanes(task, EXTREMES)), task.floats(0.0, TRIES))
    below, above = (_lanes(task, list(ends)) for ends in zip(*ENDS, strict=True))
    scale = (high - low) / (below + above + float((1 << scheme.bits) - 1))
    return Fit(scale, below.fma(scale, low))


def _best_fit(task: KernelBody, scheme: Scheme, x: Pointer, importance: Pointer) -> Fit:
    starts = range(0, scheme.group, TRIES)
    vectors = [(x + start).load(TRIES) for start in starts]
    weights, weighted = task.stack(scheme.group), task.stack(scheme.group)
    rms = task.call("llvm.sqrt.f32", F32, (sum(v * v for v in vectors).reduce(Value.__add__) / float(scheme.group)).node)
    K = float(os.environ.get("K", 0))
    for start, vector in zip(starts, vectors, strict=True):
        (weights + start).store((importance + start).load(TRIES) * ((magnitude(vector) * (K * _inverse(rms))) + 1.0))
        (weighted + start).store((weights + start).load(TRIES) * vector)
    total_w, total_wx = (
        sum((values + start).load(TRIES) for start in starts).reduce(Value.__add__) for values in (weights, weighted)
    )
    scale, minimum = (Variable(value) for value in _first_fits(task, scheme, vectors))
    gain = Variable(task.floats(0.0, TRIES))  # The squared error is a constant less this.
    with task.loop(0, REFITS):
        inverse = _inverse(scale)
        wq, wqq, wqx = (Variable(task.floats(0.0, TRIES)) for _ in range(3))
        with task.loop(0, scheme.group) as index:
            q = _steps(scheme, x[index].broadcast(TRIES), inverse, minimum)
            weighted_q = q * weights[index]
            wq.set(wq + weighted_q)
            wqq.set(weighted_q.fma(q, wqq))
            wqx.set(q.fma(weighted[index], wqx))
        if scheme.minimums:
            mean = wq / total_w
            spread = wqq - mean * wq
            scale.set(((wqx - mean * total_wx) / spread).where(spread > wqq * 1e-5, scale))
            minimum.set(total_wx / total_w - scale * mean)
        else:
            scale.set((wqx / wqq).where(wqq > 0.0, scale))
        gain.set(scale.fma(wqx, minimum * total_wx))
    best = task.iota(TRIES).where(gain.equals(gain.reduce(Value.at_least)), TRIES - 1).reduce(Value.at_most)
    return Fit(scale.lane(best), minimum.lane(best))


def _share(task: KernelBody, values: Value, name: str, block: Value) -> Value:
    """Store a block's scales, or its minimums, as one bfloat16 and their multipliers. Gives what they then are."""
    needed = magnitude(values).reduce(max_or_nan) / LARGEST_INT8
    bits = (needed.convert("bitcast", I32) + 0xFFFF) >> 16  # Rounded up, so that no multiplier passes a byte.
    task.pointer(f"{name}s", I16)[block] = bits.where(needed.equals(needed), 0x7FC0).convert("trunc", I16)
    shared = (bits << 16).convert("bitcast", F32)
    rounded = values.fma(_inverse(shared), ROUNDING_BIAS)
    assert values.lanes
    multipliers = task.pointer(f"{name}_multipliers", I8) + block * values.lanes
    multipliers.store(rounded.convert("bitcast", I32).convert("trunc", I8))
    return (rounded - ROUNDING_BIAS) * shared


def round_weights(task: KernelBody, scheme: Scheme) -> None:
    """Its units are the super-blocks of whole rows. An error counts as much as its input's `importance`."""
    groups = scheme.block // scheme.group
    scales, minimums = task.stack(groups), task.stack(groups)
    with task.loop(task.start, task.stop) as block:
        x, codes = task.pointer("x") + block * scheme.block, task.pointer("codes", I8) + block * scheme.block
        importance = task.pointer("importance") + block * scheme.block % task.integer("inputs")
        with task.loop(0, groups) as group:
            first = group * scheme.group
            scales[group], minimums[group] = _best_fit(task, scheme, x + first, importance + first)
        # A weight that is not a number reaches the scale, and so spoils its output.
        nan_or_zero = (x.load(scheme.block) * 0.0).reduce(Value.__add__)
        scales.store(_share(task, scales.load(groups) + nan_or_zero, "scale", block))
        if scheme.minimums:
            minimums.store(_share(task, minimums.load(groups), "minimum", block))
        with task.loop(0, scheme.block, TRIES) as at:
            group = at // scheme.group
            steps = _steps(scheme, (x + at).load(TRIES), _inverse(scales[group]), minimums[group])
            whole = (steps + (ROUNDING_BIAS + (scheme.zero_point or 0))).convert("bitcast", I32)
            (codes + at).store(whole.convert("trunc", I8))
