"""The matrix product over int8 weights, with one scale for each output.

Activations become int16, with one scale for each row. That keeps the few huge values which spoil 8-bit activations, and
still does two products in each lane of an instruction. Sums are exact, so a row's result is the same in any batch.
Panels are laid out [panel][pair of inputs][output][2].
"""

from collections.abc import Sequence
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.nn import functional

from ..interface import Consumed, keep
from .code import F32, I8, I16, I32, Value, Variable, shaped
from .compiler import Grid, NativeOp, Task, kernel
from .linear import PREFETCH_BYTES, PanelLinear, scatter, tiles_of, write_row
from .maths import ROUNDER
from .memory import CACHE_LINE, Arena
from .target import Target
from .threads import ThreadTeam

LARGEST_WEIGHT, LARGEST_ACTIVATION = 127, 32_000
# A row's magnitudes add up to no more than this, so no sum can overflow. The margin is for their rounding.
LARGEST_TOTAL = 0.98 * 2**31 / LARGEST_WEIGHT
SMALLEST_SCALE = 1e-30
ROWS_PER_TASK = 8
ROUNDED_AT_ONCE = 1 << 18  # Larger temporaries leave holes in the heap.
PAIR_INSTRUCTIONS = {
    (16, "+avx512bw"): "llvm.x86.avx512.pmaddw.d.512",
    (8, "+avx2"): "llvm.x86.avx2.pmadd.wd",
    (4, "+sse2"): "llvm.x86.sse2.pmadd.wd",
}

# Products of one shape take turns, so they share their scratch.
_scratch: WeakValueDictionary[tuple[int, int], Tensor] = WeakValueDictionary()


def _pair_products(task: Task, left: Value, right: Value) -> Value:
    """Multiply two int16 vectors, and add each pair of neighbours as int32."""
    lanes, features = task.target.lanes, task.target.features.split(",")
    for (width, feature), name in PAIR_INSTRUCTIONS.items():
        if width == lanes and feature in features:
            return task.call(name, shaped(I32, lanes), left.node, right.node)
    products = left.convert("sext", I32) * right.convert("sext", I32)
    return products.every_other(0) + products.every_other(1)


def _quantize_rows(task: Task, width: int) -> None:
    """A row of scratch is its scale, and then its pairs."""
    lanes = task.target.lanes
    with task.loop(task.start, task.stop) as row:
        x = task.pointer("x") + row * task.integer("x_stride")
        scratch = task.pointer("scratch") + row * task.integer("scratch_stride")
        highest, total = (Variable(task.floats(0.0, lanes)) for _ in range(2))
        for offset, count in task.each_vector(width, lanes):
            values = (x + offset).load(count).pad(lanes, 0.0)
            size = values.at_least(0.0 - values)
            highest.set(highest.at_least(size))
            total.set(total + size)
        # The total comes first, so that a NaN reaches the scale, and through it every output.
        by_total = total.fold(Value.__add__) / LARGEST_TOTAL
        scale = by_total.at_least(highest.fold(Value.at_least) / float(LARGEST_ACTIVATION)).at_least(SMALLEST_SCALE)
        scratch[0], inverse = scale, 1.0 / scale
        for offset, count in task.each_vector(width, lanes):
            rounded = (x + offset).load(count).times_plus(inverse, ROUNDER).convert("bitcast", I32)
            ((scratch + 1).to(I16) + offset).store(rounded.convert("trunc", I16))


def _product(task: Task, gated: bool, accumulate: bool) -> None:
    lanes, tallest = task.target.lanes, task.target.accumulators // 2
    pairs, stride, step = task.integer("pairs"), task.integer("scratch_stride"), 4 * lanes
    panel = task.pointer("weights", I8) + task.column * pairs * step
    results = task.stack(tallest * 2 * lanes, I32)

    for tile, tiles, top, bottom in tiles_of(task):
        scratch = task.pointer("scratch") + top * stride
        # With several tiles, each fetches its part of the next panel while it computes on this one.
        pace = (tiles + (step - 1)) // tiles
        ahead = panel + (pairs * step + tile * pace * pairs).where(tiles > 1, PREFETCH_BYTES)
        for height in task.each_case(bottom - top, range(1, tallest + 1)):
            sums = [[Variable(task.value(0, I32).widen(lanes)) for _ in range(2)] for _ in range(height)]
            x_rows = [(scratch + (stride * row + 1)).to(I32) for row in range(height)]
            with task.loop(0, pairs) as k:
                for offset in range(0, step, CACHE_LINE):
                    (ahead + (k * pace + offset)).prefetch()
                halves = [panel + (k * step + half * 2 * lanes) for half in range(2)]
                weights = [half.load(2 * lanes).convert("sext", I16) for half in halves]
                for x_row, row_sums in zip(x_rows, sums, strict=True):
                    factors = x_row[k].widen(lanes).reinterpret(I16, 2 * lanes)
                    for weight, total in zip(weights, row_sums, strict=True):
                        total.set(total + _pair_products(task, weight, factors))
            for index, total in enumerate(total for row_sums in sums for total in row_sums):
                (results + index * lanes).store(total)
        with task.loop(0, bottom - top) as row:
            scaled = []
            for half in range(2):
                place = (task.column * 2 + half) * lanes
                scales, bias = ((task.pointer(name) + place).load(lanes) for name in ("scales", "bias"))
                exact = (results + (row * 2 + half) * lanes).load(lanes).convert("sitofp", F32)
                scaled.append(exact.times_plus(scales * scratch[row * stride], bias))
            write_row(task, top + row, scaled[0], scaled[1], gated, accumulate)


def quantize(rows: Tensor) -> tuple[Tensor, Tensor]:
    """The integers, and each row's scale."""
    scales = rows.abs().amax(1, keepdim=True).float().clamp_(min=SMALLEST_SCALE) / LARGEST_WEIGHT
    return (rows / scales).round_().to(torch.int8), scales


class Int8Linear(PanelLinear):
    def __init__(self, inputs: int, outputs: int, gated: bool, target: Target, team: ThreadTeam, arena: Arena) -> None:
        super().__init__(inputs, outputs, gated, target, team)
        self._pairs = -(-inputs // 2)
        self._weights = arena.zeros(self._panels, self._pairs, 2, target.lanes, 2, dtype=torch.int8)
        # Seen as 16-bit words, a pair moves as one element.
        self._vectors = self._weights.view(torch.int16)[..., 0].permute(0, 2, 3, 1)
        self._scales = torch.zeros_like(self._bias)

    def _fill_weights(self, parts: Sequence[Tensor], consumed: Consumed) -> None:
        per_panel = 2 * self._target.lanes
        at_once = per_panel * max(1, ROUNDED_AT_ONCE // (per_panel * self.inputs))
        places = zip(parts, self._places(parts, self._vectors), self._places(parts, self._scales), strict=True)
        for part, (vectors, first), (scale_vectors, _) in places:
            for start in range(0, len(part), at_once):
                integers, scales = quantize(rows := part[start : start + at_once])
                words = functional.pad(integers, (0, self.inputs % 2)).contiguous().view(torch.int16)
                scatter(words, vectors, first + start, keep)
                scatter(scales, scale_vectors, first + start, keep)
                consumed(rows)

    def _bind(self, x: Tensor, grid: Grid, accumulate: bool, shared: dict[str, Any]) -> NativeOp:
        per_line = CACHE_LINE // 4
        # Rows an odd number of cache lines apart do not evict one another.
        shape = len(x), (-(-(self._pairs + 1) // per_line) | 1) * per_line
        if (scratch := _scratch.get(shape)) is None:
            scratch = _scratch[shape] = torch.empty(shape)
        between: dict[str, Tensor | int] = {"scratch": scratch, "scratch_stride": shape[1]}
        first = kernel(_quantize_rows, self._target, self.inputs).bind(
            Grid(grid.units, ROWS_PER_TASK), x=x, x_stride=x.stride(0), **between
        )
        product = kernel(_product, self._target, self._gated, accumulate)
        own: dict[str, Tensor | int] = {"weights": self._weights, "scales": self._scales, "pairs": self._pairs}
        return first.then(product.bind(grid, **own, **between, **shared))

    def lookup(self, ids: Tensor) -> Tensor:
        integers = self._rows_of(self._vectors, ids).contiguous().view(torch.int8)[..., : self.inputs]
        return integers * self._rows_of(self._scales, ids)
