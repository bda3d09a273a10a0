"""The matrix product in fixed point, which does two or four times the products of float32 in one instruction.

Each output's weights share a scale. A row of activations is cut into segments with a scale each, so that one huge value
coarsens only its neighbours. A segment's sum is exact, so a row's result is the same in any batch. Panels are laid out
[panel][word of inputs][output][input].
"""

from collections.abc import Sequence
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.nn import functional

from ..interface import Consumed, keep
from .code import F32, I8, I16, I32, Pointer, Value, Variable
from .compiler import Grid, NativeOp, Task, kernel
from .dot_products import UNSIGNED_ZERO, Operands
from .linear import PREFETCH_BYTES, PanelLinear, scatter, tiles_of, write_row
from .maths import ROUNDER
from .memory import CACHE_LINE, Arena
from .target import Target
from .threads import ThreadTeam

LONGEST_SEGMENT = {torch.int16: 256, torch.int8: 64}  # inputs, by the type of the activations
# A sum is no more than the product of the two sides' Euclidean norms, and these keep that under 2^31.
ACTIVATION_NORM, WEIGHT_NORM = 32_700.0, 65_500.0
LARGEST_INT8, LARGEST_INT16 = 127.0, 32_767.0
SMALLEST_SCALE = 2.0**-100
# One segment of one row is a slot of scratch: these two words, and then the activations.
SCALE, FIRST_SUM, HEADER_WORDS = range(3)
ROWS_PER_TASK = 8
ROUNDED_AT_ONCE = 1 << 18  # Larger temporaries leave holes in the heap.

# Products of one shape take turns, so they share their scratch.
_scratch: WeakValueDictionary[tuple[int, int, Operands], Tensor] = WeakValueDictionary()


def segment_length(inputs: int, operands: Operands) -> int:
    """Near-equal lengths, in whole vectors."""
    count = -(-inputs // LONGEST_SEGMENT[operands.activation])
    return -(-inputs // (16 * count)) * 16


def _slot_words(operands: Operands) -> int:
    return HEADER_WORDS + LONGEST_SEGMENT[operands.activation] // operands.per_word


def _round_segment(task: Task, x: Pointer, slot: Pointer, length: int, operands: Operands) -> None:
    lanes, narrow = task.target.lanes, operands.activation == torch.int8
    squares, highest = (Variable(task.floats(0.0, lanes)) for _ in range(2))
    for offset, count in task.each_vector(length, lanes):
        values = (x + offset).load(count).pad(lanes, 0.0)
        squares.set(values.times_plus(values, squares))
        highest.set(highest.at_least(values.at_least(0.0 - values)))
    # Through the squares a NaN reaches the scale, and so every output.
    if narrow:
        scale = squares.times_plus(0.0, highest).fold(lambda a, b: a.at_least(b) + b * 0.0) / LARGEST_INT8
    else:
        scale = task.call("llvm.sqrt.f32", F32, squares.fold(Value.__add__).node) / ACTIVATION_NORM
    slot[SCALE] = scale = scale.at_least(SMALLEST_SCALE)
    inverse, total = 1.0 / scale, Variable(task.value(0, I32).widen(lanes))
    integers = (slot + HEADER_WORDS).to(I8 if narrow else I16)
    for offset, count in task.each_vector(length, lanes):
        rounded = (x + offset).load(count).times_plus(inverse, ROUNDER).convert("bitcast", I32)
        (integers + offset).store(short := rounded.convert("trunc", integers.element))
        total.set(total + short.convert("sext", I32).pad(lanes, 0))
    if operands.weight == torch.uint8:
        slot.to(I32)[FIRST_SUM] = total.fold(Value.__add__) * -UNSIGNED_ZERO


def _round_rows(task: Task, inputs: int, operands: Operands) -> None:
    length = segment_length(inputs, operands)
    whole, rest = divmod(inputs, length)
    with task.loop(task.start, task.stop) as row:
        x, stride = task.pointer("x") + row * task.integer("x_stride"), task.integer("segment_stride")
        slots = task.pointer("scratch") + row * _slot_words(operands)
        with task.loop(0, whole) as segment:
            _round_segment(task, x + segment * length, slots + segment * stride, length, operands)
        if rest:
            _round_segment(task, x + whole * length, slots + whole * stride, rest, operands)


class Reading(NamedTuple):
    """A tile computes on `panel`, while it fetches `pace` bytes of `ahead` for each word."""

    panel: Pointer
    ahead: Pointer
    pace: Value


def _sum_tile(task: Task, operands: Operands, top: Value, height: int, reading: Reading, results: Pointer) -> None:
    lanes, words, per_segment = task.target.lanes, task.integer("words"), task.integer("segment_words")
    half = lanes * operands.vector_bytes
    panel, ahead, pace = reading
    for index in range(2 * height):
        (results + index * lanes).store(task.floats(0.0, lanes))
    segment = Variable(task.value(0))
    with task.loop(0, words, per_segment) as first:
        scratch = task.pointer("scratch") + segment * task.integer("segment_stride")
        slots = [scratch + top * _slot_words(operands) + row * _slot_words(operands) for row in range(height)]
        starts = [slot.to(I32)[FIRST_SUM] if operands.weight == torch.uint8 else task.value(0, I32) for slot in slots]
        sums = [[Variable(start.widen(lanes)) for _ in range(2)] for start in starts]
        with task.loop(0, (words - first).at_most(per_segment)) as k:
            for offset in range(0, 2 * half, CACHE_LINE):
                (ahead + ((first + k) * pace + offset)).prefetch()
            vectors = [operands.load_weights(panel + (first + k) * (2 * half) + at, lanes) for at in (0, half)]
            for slot, row_sums in zip(slots, sums, strict=True):
                word = (slot + HEADER_WORDS).to(I32)[k]
                for vector, total in zip(vectors, row_sums, strict=True):
                    total.set(operands.add_products(task, total, vector, word))
        for row, row_sums in enumerate(sums):
            for index, total in enumerate(row_sums, 2 * row):
                result = results + index * lanes
                result.store(total.convert("sitofp", F32).times_plus(slots[row][SCALE], result.load(lanes)))
        segment.set(segment + 1)


def _product(task: Task, operands: Operands) -> None:
    lanes, tallest = task.target.lanes, task.target.accumulators // 2
    words, step = task.integer("words"), 2 * lanes * operands.vector_bytes
    panel = task.pointer("weights", I8) + task.column * words * step
    results = task.stack(tallest * 2 * lanes)

    for tile, tiles, top, bottom in tiles_of(task):
        # With several tiles, each fetches its part of the next panel while it computes on this one.
        pace = (tiles + (step - 1)) // tiles
        ahead = panel + (words * step + tile * pace * words).where(tiles > 1, PREFETCH_BYTES)
        for height in task.each_case(bottom - top, range(1, tallest + 1)):
            _sum_tile(task, operands, top, height, Reading(panel, ahead, pace), results)
        with task.loop(0, bottom - top) as row:
            scaled = []
            for half in range(2):
                place = (task.column * 2 + half) * lanes
                scales, bias = ((task.pointer(name) + place).load(lanes) for name in ("scales", "bias"))
                scaled.append((results + (row * 2 + half) * lanes).load(lanes).times_plus(scales, bias))
            write_row(task, top + row, scaled[0], scaled[1])


def round_weights(rows: Tensor, operands: Operands) -> tuple[Tensor, Tensor]:
    """The integers as they are stored, and each row's scale."""
    rows = rows.to(torch.float32, copy=True)
    largest = rows.abs().amax(1, keepdim=True)
    if operands.weight == torch.int16:
        norms = [part.norm(dim=1, keepdim=True) for part in rows.split(segment_length(rows.shape[1], operands), dim=1)]
        needed = torch.maximum(largest / LARGEST_INT16, torch.cat(norms, 1).amax(1, keepdim=True) / WEIGHT_NORM)
        # With a power of two, all but the tiniest of a row's bfloat16 weights stay exactly as they were.
        scales = needed.clamp_(min=SMALLEST_SCALE).log2_().ceil_().exp2_()
    else:
        scales = (largest / LARGEST_INT8).clamp_(min=SMALLEST_SCALE)
    rows.div_(scales).round_()
    return (rows.add_(UNSIGNED_ZERO) if operands.weight == torch.uint8 else rows).to(operands.weight), scales


class FixedPointLinear(PanelLinear):
    def __init__(
        self, inputs: int, outputs: int, gated: bool, dtype: torch.dtype, target: Target, team: ThreadTeam, arena: Arena
    ) -> None:
        super().__init__(inputs, outputs, gated, target, team)
        self._operands = operands = Operands.fastest(dtype, target)
        self._dtype = dtype
        self._words = -(-inputs // operands.per_word)
        # As one element, the weights that meet a word of inputs move together.
        grouped = torch.int32 if operands.vector_bytes == 4 else torch.int16
        self._weights = arena.zeros(self._panels, self._words, 2, target.lanes, dtype=grouped)
        self._vectors = self._weights.permute(0, 2, 3, 1)
        self._scales = torch.zeros_like(self._bias)

    def _fill_weights(self, parts: Sequence[Tensor], consumed: Consumed) -> None:
        per_panel = 2 * self._target.lanes
        at_once = per_panel * max(1, ROUNDED_AT_ONCE // (per_panel * self.inputs))
        places = zip(parts, self._places(parts, self._vectors), self._places(parts, self._scales), strict=True)
        for part, (vectors, first), (scale_vectors, _) in places:
            for start in range(0, len(part), at_once):
                rows = part[start : start + at_once]
                as_asked = rows.to(self._dtype) if self._dtype.is_floating_point else rows
                integers, scales = round_weights(as_asked, self._operands)
                padded = functional.pad(integers, (0, -self.inputs % self._operands.per_word))
                scatter(padded.contiguous().view(vectors.dtype), vectors, first + start, keep)
                scatter(scales, scale_vectors, first + start, keep)
                consumed(rows)

    def _bind(self, x: Tensor, grid: Grid, shared: dict[str, Any]) -> NativeOp:
        operands, length = self._operands, segment_length(self.inputs, self._operands)
        key = len(x), self.inputs, operands
        if (scratch := _scratch.get(key)) is None:
            scratch = _scratch[key] = torch.zeros(-(-self.inputs // length), len(x), _slot_words(operands))
        between: dict[str, Any] = {"scratch": scratch, "segment_stride": scratch.stride(0)}
        first = kernel(_round_rows, self._target, self.inputs, operands).bind(
            Grid(grid.units, ROWS_PER_TASK), x=x, x_stride=x.stride(0), **between
        )
        own = {"weights": self._weights, "scales": self._scales}
        sizes = {"words": self._words, "segment_words": length // operands.per_word}
        product = kernel(_product, self._target, operands)
        return first.then(product.bind(grid, **own, **sizes, **between, **shared))

    def lookup(self, ids: Tensor) -> Tensor:
        stored = self._rows_of(self._vectors, ids).contiguous().view(self._operands.weight)[..., : self.inputs].float()
        integers = stored - UNSIGNED_ZERO if self._operands.weight == torch.uint8 else stored
        return integers * self._rows_of(self._scales, ids)
