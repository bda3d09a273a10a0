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


def _best_fit(task: KernelBody, scheme: Scheme, x: Pointer) -> Fit:
    vectors = [(x + start).load(TRIES) for start in range(0, scheme.group, TRIES)]
    scale, minimum = _first_fits(task, scheme, vectors)
    inverse = _inverse(scale)
    sum_q, sum_qq, sum_qx = (Variable(task.floats(0.0, TRIES)) for _ in range(3))
    with task.loop(0, scheme.group) as index:
        q = _steps(scheme, x[index].broadcast(TRIES), inverse, minimum)
        sum_q.set(sum_q + q)
        sum_qq.set(q.fma(q, sum_qq))
        sum_qx.set(q.fma(x[index], sum_qx))
    # By least squares. The squared error is a constant less `gain`.
    if scheme.minimums:
        sum_x, share = sum(vectors[1:], vectors[0]).reduce(Value.__add__), 1 / scheme.group
        spread = sum_qq - sum_q * sum_q * share
        scale = ((sum_qx - sum_q * sum_x * share) / spread).where(spread > 0.0, scale)
        minimum = (sum_x - scale * sum_q) * share
        gain = scale.fma(sum_qx, minimum * sum_x)
    else:
        scale = (sum_qx / sum_qq).where(sum_qq > 0.0, scale)
        gain = scale * sum_qx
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
    """Its units are the super-blocks of whole rows."""
    groups = scheme.block // scheme.group
    scales, minimums = task.stack(groups), task.stack(groups)
    with task.loop(task.start, task.stop) as block:
        x, codes = task.pointer("x") + block * scheme.block, task.pointer("codes", I8) + block * scheme.block
        with task.loop(0, groups) as group:
            scales[group], minimums[group] = _best_fit(task, scheme, x + group * scheme.group)
        # A weight that is not a number reaches the scale, and so spoils its output.
        nan_or_zero = x.load(scheme.block).reduce(Value.__add__) * 0.0
        scales.store(_share(task, scales.load(groups) + nan_or_zero, "scale", block))
        if scheme.minimums:
            minimums.store(_share(task, minimums.load(groups), "minimum", block))
        with task.loop(0, scheme.block, TRIES) as at:
            group = at // scheme.group
            steps = _steps(scheme, (x + at).load(TRIES), _inverse(scales[group]), minimums[group])
            whole = (steps + (ROUNDING_BIAS + (scheme.zero_point or 0))).convert("bitcast", I32)
            (codes + at).store(whole.convert("trunc", I8))
