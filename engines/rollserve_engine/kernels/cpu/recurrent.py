"""Gated DeltaNet. Tokens pass through the state one by one, so its bits do not depend on how a prompt is cut.

A slot holds, for each layer, the convolution's last inputs and then each head's state. The columns of a state never
mix, so it is kept as strips of a few columns, each of which stays in the first-level cache for a whole chunk.
"""

import math
from array import array
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate

import torch
from torch import Tensor

from ..interface import L2_EPSILON, DeltaWeights, Rows, StateCache, StateShape, StateUpdates
from . import rowwise
from .jit import maths
from .jit.code import F32, I64, Pointer, Value, Variable
from .jit.compiler import Grid, KernelBody, NativeOp, kernel
from .jit.target import Target
from .memory import CACHE_LINE, reserve
from .rowwise import row_of

UPDATE_ROW, UPDATE_END, UPDATE_SOURCE, UPDATE_TARGET, UPDATE_WORDS = range(5)
CHANNELS_PER_TASK = 512
STRIP = 32  # columns
SOFTPLUS_LIMIT = 20.0  # Above it, the result is its argument.


@contextmanager
def _each_update(task: KernelBody, offset: Value, size: int) -> Iterator[tuple[Pointer, Value, Value]]:
    """Of the task's sequence. Gives this part of the slot to update in place, and the rows that pass through it."""
    plan = task.pointer("plan", I64).follow(I64)
    with task.loop(plan[task.start], plan[task.start + 1], UPDATE_WORDS) as at:
        update, slots, stride = plan + at, task.pointer("slots") + offset, task.integer("slot_stride")
        source, target = slots + update[UPDATE_SOURCE] * stride, slots + update[UPDATE_TARGET] * stride
        with task.when(update[UPDATE_SOURCE].differs(update[UPDATE_TARGET])):
            for index, count in task.each_vector(size, task.target.lanes):
                (target + index).store((source + index).load(count))
        yield target, update[UPDATE_ROW], update[UPDATE_END]


def _convolve(task: KernelBody, channels: int, width: int, length: int) -> None:
    """In place, on `width` of the channels."""
    size, weights = (length - 1) * width, task.pointer("weights") + task.column * width
    with _each_update(task, task.column * size, size) as (history, first, end), task.loop(first, end) as row:
        x = row_of(task, "x", row) + task.column * width
        for offset, count in task.each_vector(width, task.target.lanes):
            places = [history + age * width + offset for age in range(length - 1)]
            inputs, total = [place.load(count) for place in (*places, x + offset)], task.floats(0.0, count)
            for tap, values in enumerate(inputs):
                total = values.fma((weights + tap * channels + offset).load(count), total)
            for place, values in zip(places, inputs[1:], strict=True):
                place.store(values)
            (x + offset).store(maths.silu(total))


def _gates(task: KernelBody, row: Value) -> tuple[Value, Value]:
    """How much of its value the token writes, and how much of the state it keeps."""
    step = row_of(task, "a", row)[task.column] + task.pointer("dt_bias")[task.column]
    softplus = step.where(step > SOFTPLUS_LIMIT, task.call("log1pf", F32, maths.exp(step).node))
    decay = maths.exp(0.0 - task.pointer("rates")[task.column] * softplus)
    return maths.sigmoid(row_of(task, "b", row)[task.column]), decay


def _update_strip(task: KernelBody, shape: StateShape, strip: Pointer, row: Value, column: Value, width: int) -> None:
    qkv, keys = row_of(task, "x", row), shape.key_heads * shape.key_width
    q = qkv + task.column // (shape.value_heads // shape.key_heads) * shape.key_width
    k, v, out = q + keys, qkv + 2 * keys + column, row_of(task, "out", row) + column
    beta, decay = _gates(task, row)
    lanes = math.gcd(width, task.target.lanes)
    vectors = range(0, width, lanes)

    def sums() -> list[list[Variable]]:
        """For even and for odd rows, so that no addition waits for the one before."""
        return [[Variable(task.floats(0.0, lanes)) for _ in range(2)] for _ in vectors]

    recalled, read = sums(), sums()
    for first, count in task.each_vector(shape.key_width, 2):
        for odd in range(count):
            for offset, totals in zip(vectors, recalled, strict=True):
                totals[odd].set((strip + (first + odd) * width + offset).load(lanes).fma(k[first + odd], totals[odd]))
    added = [
        ((v + at).load(lanes) - (even + odd) * decay) * beta for at, (even, odd) in zip(vectors, recalled, strict=True)
    ]
    for first, count in task.each_vector(shape.key_width, 2):
        for odd in range(count):
            line = strip + (first + odd) * width
            for offset in range(0, width, CACHE_LINE // 4):
                (line + shape.key_width * width + offset).prefetch()  # the next strip
            for offset, values, totals in zip(vectors, added, read, strict=True):
                updated = values.fma(k[first + odd], (line + offset).load(lanes) * decay)
                (line + offset).store(updated)
                totals[odd].set(updated.fma(q[first + odd], totals[odd]))
    for offset, totals in zip(vectors, read, strict=True):
        (out + offset).store((totals[0] + totals[1]) * shape.key_width**-0.5)


def _delta_rule(task: KernelBody, shape: StateShape) -> None:
    """For one head of one sequence."""
    size, width = shape.key_width * shape.value_width, math.gcd(shape.value_width, STRIP)
    with (
        _each_update(task, task.column * size + shape.history_elements, size) as (state, first, end),
        task.loop(0, shape.value_width, width) as column,
        task.loop(first, end) as row,
    ):
        strip = state + column * shape.key_width
        _update_strip(task, shape, strip, row, task.column * shape.value_width + column, width)


class CpuStateCache(StateCache[NativeOp]):
    def __init__(self, shapes: Sequence[StateShape], slots: int, target: Target) -> None:
        self._shapes, self._target = shapes, target
        *offsets, self._stride = accumulate((shape.elements for shape in shapes), initial=0)
        # Before the first slot lies the empty state, which is never written and so takes no memory.
        storage = reserve((slots + 1) * self._stride * 4).view(torch.float32)
        self._layers = [storage[self._stride + offset :] for offset in offsets]
        self._sequences, self._rows = Rows(0), Rows(0)
        self._plan = array("q")
        self._plan_address = torch.zeros(1, dtype=torch.int64)

    def begin_step(self, updates: Sequence[StateUpdates]) -> None:
        """The plan says where each sequence's updates begin, and then lists them."""
        self._plan = array("q", accumulate((len(own) * UPDATE_WORDS for own in updates), initial=len(updates) + 1))
        row = 0
        for length, source, target in (update for own in updates for update in own):
            self._plan.extend((row, row + length, source, target))
            row += length
        self._sequences.value, self._rows.value = len(updates), row
        self._plan_address.fill_(self._plan.buffer_info()[0])

    def tensors(self, slot: int) -> list[Tensor]:
        return [self._layers[0][slot * self._stride :][: self._stride]]

    def gated_delta(
        self, layer: int, qkv: Tensor, b: Tensor, a: Tensor, out: Tensor, weights: DeltaWeights
    ) -> list[NativeOp]:
        shape, target = self._shapes[layer], self._target
        arguments: dict[str, Tensor | float] = {
            "plan": self._plan_address,
            "slots": self._layers[layer],
            "slot_stride": self._stride,
            "weights": weights.conv.T.contiguous(),
            "rates": weights.rates,
            "dt_bias": weights.dt_bias,
        }
        for name, tensor in (("x", qkv), ("b", b), ("a", a), ("out", out)):
            arguments[name], arguments[f"{name}_stride"] = tensor, tensor.stride(0)
        width = math.gcd(shape.channels, CHANNELS_PER_TASK)
        convolve = kernel(_convolve, target, shape.channels, width, shape.conv_length)
        # An RMSNorm, with the width taken out of its mean, gives the queries and the keys a length of 1.
        to_unit_length = kernel(rowwise.norm, target, 2 * shape.key_heads, shape.key_width, False)
        in_place: dict[str, Tensor | float] = {**arguments, "out": qkv, "out_stride": qkv.stride(0)}
        in_place["epsilon"] = L2_EPSILON / shape.key_width
        in_place["weight"] = torch.full([shape.key_width], shape.key_width**-0.5)
        return [
            convolve.bind(Grid(self._sequences, 1, shape.channels // width), **arguments),
            to_unit_length.bind(Grid(self._rows, rowwise.ROWS_PER_TASK), **in_place),
            kernel(_delta_rule, target, shape).bind(Grid(self._sequences, 1, shape.value_heads), **arguments),
        ]
