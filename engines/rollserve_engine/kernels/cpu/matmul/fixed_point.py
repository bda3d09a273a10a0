"""The matrix product in fixed point, which does two or four times the products of float32 in one instruction.

Each output's weights share a scale. A row of activations is cut into segments with a scale each. A segment's sum is
exact, so a row's result is the same in any batch. The few activations and weights that a shared scale would distort are
multiplied in float32 (`outliers`). Panels are laid out [panel][word of inputs][output][input].
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ....metadata.roles import Role
from ...interface import Consumed, Rows, no_op
from ..jit.code import F32, I8, I32, Pointer, Value, Variable
from ..jit.compiler import Grid, KernelBody, NativeOp, kernel
from ..jit.target import Target
from ..jit.threads import ThreadTeam
from ..memory import CACHE_LINE, Arena, reserve, shared_scratch
from .dot_products import ZERO_POINT, Operands
from .linear import PanelLinear, tiles_of, write_row
from .outliers import FloatInputs, find_float_columns
from .quantize import (
    FIRST_SUM,
    HEADER_WORDS,
    INPUTS_AT_ONCE,
    SCALE,
    WEIGHT_NORM,
    quantize_activations,
    quantize_weights,
    segment_length,
    slot_words,
)

ROWS_PER_TASK = 8
PREFETCH_BYTES, PREFETCH_BYTES_PER_ROW = 2560, 512
QUANTIZED_AT_ONCE = 1 << 18


class PanelCursor(NamedTuple):
    """A tile computes on `panel`, and prefetches `prefetch_step` more bytes for each word of inputs."""

    panel: Pointer
    prefetch_from: Pointer
    prefetch_step: Value


def _sum_tile(
    task: KernelBody, operands: Operands, top: Value, height: int, cursor: PanelCursor, results: Pointer
) -> None:
    lanes, words, per_segment = task.target.lanes, task.integer("words"), task.integer("segment_words")
    half = lanes * operands.vector_bytes
    panel, prefetch_from, prefetch_step = cursor
    for index in range(2 * height):
        (results + index * lanes).store(task.floats(0.0, lanes))
    segment = Variable(task.value(0))
    with task.loop(0, words, per_segment) as first:
        scratch = task.pointer("scratch") + segment * task.integer("segment_stride")
        slots = [scratch + top * slot_words(operands) + row * slot_words(operands) for row in range(height)]
        starts = [slot.to(I32)[FIRST_SUM] if operands.weight == torch.uint8 else task.value(0, I32) for slot in slots]
        sums = [[Variable(start.broadcast(lanes)) for _ in range(2)] for start in starts]
        with task.loop(0, (words - first).at_most(per_segment)) as k:
            for offset in range(0, 2 * half, CACHE_LINE):
                (prefetch_from + ((first + k) * prefetch_step + offset)).prefetch()
            vectors = [operands.load_weights(panel + (first + k) * (2 * half) + at, lanes) for at in (0, half)]
            for slot, row_sums in zip(slots, sums, strict=True):
                word = (slot + HEADER_WORDS).to(I32)[k]
                for vector, total in zip(vectors, row_sums, strict=True):
                    total.set(operands.add_products(task, total, vector, word))
        for row, row_sums in enumerate(sums):
            for index, total in enumerate(row_sums, 2 * row):
                result = results + index * lanes
                whole = operands.whole_words(task, total).convert("sitofp", F32)
                result.store(whole.fma(slots[row][SCALE], result.load(lanes)))
        segment.set(segment + 1)


def _add_float_inputs(
    task: KernelBody, operands: Operands, panel: Pointer, floats: FloatInputs, totals: list[Variable]
) -> None:
    """Add to one row's two vectors what was left out of its integer sums."""
    lanes, columns = task.target.lanes, task.integer("float_column_count")
    with task.loop(0, columns) as entry:
        float_weights = task.pointer("float_weights") + (task.column * columns + entry) * (2 * lanes)
        for half, total in enumerate(totals):
            total.set((float_weights + half * lanes).load(lanes).fma(floats.value(entry), total))
    with task.loop(columns, floats.count) as entry:
        word, place = floats.index(entry) // operands.per_word, floats.index(entry) % operands.per_word
        for half, total in enumerate(totals):
            vector = operands.load_weights(panel + (word * 2 + half) * (lanes * operands.vector_bytes), lanes)
            integers = operands.weights_of_input(task, vector, place).convert("sitofp", F32)
            total.set((integers * _of_outputs(task, "scales", half)).fma(floats.value(entry), total))


def _of_outputs(task: KernelBody, name: str, half: int) -> Value:
    """One of the panel's two vectors of scales, or of biases."""
    return (task.pointer(name) + (task.column * 2 + half) * task.target.lanes).load(task.target.lanes)


def _product(task: KernelBody, operands: Operands) -> None:
    # Taller tiles leave no registers for the float sums, which costs most where segments are short.
    lanes, max_height = task.target.lanes, min(task.target.accumulators // 2, 6 if operands.per_word == 4 else 8)
    words, step = task.integer("words"), 2 * lanes * operands.vector_bytes
    panel = task.pointer("weights", I8) + task.column * words * step
    results = task.stack(max_height * 2 * lanes)

    for tile, tiles, top, bottom in tiles_of(task, max_height):
        # With several tiles, each prefetches its part of the next panel while it computes on this one.
        prefetch_step = (tiles + (step - 1)) // tiles
        near = (bottom - top) * PREFETCH_BYTES_PER_ROW + PREFETCH_BYTES  # A taller tile has fewer loads under way.
        prefetch_from = panel + (words * step + tile * prefetch_step * words).where(tiles > 1, near)
        for height in task.each_case(bottom - top, range(1, max_height + 1)):
            _sum_tile(task, operands, top, height, PanelCursor(panel, prefetch_from, prefetch_step), results)
        scales, bias = ([_of_outputs(task, name, half) for half in range(2)] for name in ("scales", "bias"))
        with task.loop(0, bottom - top) as row:
            sums, floats = results + row * (2 * lanes), FloatInputs(task, top + row)
            totals = [Variable((sums + half * lanes).load(lanes).fma(scales[half], bias[half])) for half in range(2)]
            with task.when(floats.count > 0):
                _add_float_inputs(task, operands, panel, floats, totals)
            write_row(task, top + row, totals[0], totals[1])


class FixedPointLinear(PanelLinear):
    def __init__(
        self,
        inputs: int,
        outputs: int,
        gated: bool,
        dtype: torch.dtype,
        target: Target,
        team: ThreadTeam,
        arena: Arena,
        role: Role,
    ) -> None:
        super().__init__(inputs, outputs, gated, target, team)
        # An output head reads the model's most uneven activations, and no later layer averages its errors out.
        is_head = dtype == torch.int8 and role == Role.HEAD
        self._operands = operands = Operands(dtype, torch.int16) if is_head else Operands.fastest(dtype, target)
        self._dtype = dtype
        self._words = -(-inputs // INPUTS_AT_ONCE) * INPUTS_AT_ONCE // operands.per_word
        # The weights that multiply one word of inputs are stored as one element, so that they stay together.
        grouped = torch.int32 if operands.vector_bytes == 4 else torch.int16
        self._weights = arena.zeros(self._panels, self._words, 2 * target.lanes, dtype=grouped)
        self._scales = torch.zeros(self._panels * 2 * target.lanes, 1)

    def _fill_weights(self, parts: Sequence[Tensor], consumed: Consumed) -> None:
        lanes, padded = self._target.lanes, self._words * self._operands.per_word
        at_once = 2 * lanes * max(1, QUANTIZED_AT_ONCE // (2 * lanes * padded))
        floats = reserve(at_once * padded * 4).view(torch.float32).view(at_once, padded)  # It would fragment the heap.
        arguments: dict[str, Tensor | float] = {"rows": floats, "inputs": padded, "norm": WEIGHT_NORM}
        arguments |= {"weights": self._weights, "scales": self._scales, "run": lanes if self._gated else 2 * lanes}
        arguments["segment_length"] = segment_length(self.inputs, self._operands)
        rounding, first = kernel(quantize_weights, self._target, self._operands), 0
        self._float_columns = columns = find_float_columns(parts)
        unquantized = [torch.empty(len(part), len(columns)) for part in parts]
        for index, part in enumerate(parts):
            # Gated, a panel holds a vector of gates and the vector that they gate.
            first, place = (0, index * lanes) if self._gated else (first, 0)
            for rows, kept in zip(part.split(at_once), unquantized[index].split(at_once), strict=True):
                floats[: len(rows), : self.inputs] = rows.to(self._dtype) if self._dtype.is_floating_point else rows
                if len(columns):
                    torch.index_select(floats[: len(rows)], 1, columns, out=kept)
                    floats[: len(rows)].index_fill_(1, columns, 0)
                op = rounding.bind(Grid(Rows(len(rows)), lanes), first=first, place=place, **arguments)
                self._team.program([op])()
                consumed(rows)
                first += len(rows)
        self._float_weights = torch.zeros(self._panels, len(columns), 2, lanes)
        if len(columns):
            self._place(unquantized, self._float_weights.permute(0, 2, 3, 1), no_op)

    def _bind(self, x: Tensor, grid: Grid, shared: dict[str, Any]) -> NativeOp:
        operands, length = self._operands, segment_length(self.inputs, self._operands)
        scratch = shared_scratch((self.inputs, operands), -(-self.inputs // length), len(x), slot_words(operands))
        floats = shared_scratch(FloatInputs, FloatInputs.words(self.inputs), len(x))
        scratch_arguments: dict[str, Any] = {"scratch": scratch, "segment_stride": scratch.stride(0)}
        scratch_arguments |= {"float_inputs": floats, "float_inputs_stride": floats.stride(0)}
        scratch_arguments |= {"float_columns": self._float_columns, "float_column_count": len(self._float_columns)}
        first = kernel(quantize_activations, self._target, self.inputs, operands).bind(
            Grid(grid.units, ROWS_PER_TASK), x=x, x_stride=x.stride(0), **scratch_arguments
        )
        own = {"weights": self._weights, "scales": self._scales, "float_weights": self._float_weights}
        sizes = {"words": self._words, "segment_words": length // operands.per_word}
        product = kernel(_product, self._target, operands)
        return first.then(product.bind(grid, **own, **sizes, **scratch_arguments, **shared))

    def lookup(self, ids: Tensor) -> Tensor:
        width = 2 * self._target.lanes
        stored = (
            self._weights[ids // width, :, ids % width].contiguous().view(self._operands.weight)[..., : self.inputs]
        )
        integers = stored.float() - ZERO_POINT if self._operands.weight == torch.uint8 else stored
        rows = integers * self._scales[ids]
        if len(self._float_columns):
            rows[..., self._float_columns] = self._float_weights.flatten(2)[ids // width, :, ids % width]
        return rows
