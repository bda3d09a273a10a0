"""LoRA's addition to a product, in one operation however many adapters the step has.

A task is a tile of rows that share an adapter, and one part of the product. It shrinks to the rank and expands again,
so no thread waits between the two. A step without adapters has no tiles, and a row's result is the same in any tile.
"""

from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ...interface import Rows
from ...low_rank import Factors, LowRank, StackedMatrix
from .. import rowwise
from ..jit.code import F32, I64, Pointer, Value, Variable
from ..jit.compiler import Grid, KernelBody, NativeOp, kernel
from ..jit.target import Target, host_target

MAX_HEIGHT = 4
RANK_STEP = 4  # Ranks are padded with zeros to a multiple of this.
TILE_WORDS = 2 + MAX_HEIGHT  # the adapter's table, the number of rows, the rows
TARGET_WORDS = 3  # in an adapter's table: the rank or 0, then where `down` and `up` are
GATED_PER_TASK = 4


def _shrink(task: KernelBody, x_rows: list[Pointer], down: Pointer, rank: Value, inner: Pointer, inputs: int) -> None:
    """`down` is [rank][input], and `inner` [rank][row]."""
    lanes = task.target.lanes
    together = RANK_STEP if task.target.accumulators >= RANK_STEP * len(x_rows) else RANK_STEP // 2
    with task.loop(0, rank, together) as first:
        sums = [[Variable(task.floats(0.0, lanes)) for _ in x_rows] for _ in range(together)]
        for offset, count in task.each_vector(inputs, lanes):
            values = [(x + offset).load(count).pad(lanes, 0.0) for x in x_rows]
            for index, totals in enumerate(sums):
                weights = (down + (first + index) * inputs + offset).load(count).pad(lanes, 0.0)
                for value, total in zip(values, totals, strict=True):
                    total.set(weights.fma(value, total))
        for index, totals in enumerate(sums):
            for row, total in enumerate(totals):
                inner[(first + index) * MAX_HEIGHT + row] = total.reduce(Value.__add__)


def _expand(task: KernelBody, rows: list[Pointer], up: Pointer, rank: Value, inner: Pointer, outputs: Value) -> None:
    """`up` is [vector of outputs][rank][lane]."""
    lanes = task.target.lanes
    with task.loop(0, outputs, lanes) as offset:
        # Two sums for each row, since one alone would wait on itself.
        sums = [[Variable(task.floats(0.0, lanes)) for _ in rows] for _ in range(2)]
        with task.loop(0, rank, RANK_STEP) as first:
            for index in range(RANK_STEP):
                weights = (up + (offset * rank + (first + index) * lanes)).load(lanes)
                for row, total in enumerate(sums[index % 2]):
                    total.set(weights.fma(inner[(first + index) * MAX_HEIGHT + row], total))
        remaining = outputs - offset
        for out_row, even, odd in zip(rows, *sums, strict=True):
            out, values = out_row + offset, even + odd
            with task.when(remaining >= lanes):
                out.store(out.load(lanes) + values)
            with task.when(remaining < lanes), task.loop(0, remaining) as lane:
                out[lane] = out[lane] + values.lane(lane)


def _add(task: KernelBody, inputs: int, max_rank: int) -> None:
    tile = task.pointer("tiles", I64) + task.start * TILE_WORDS
    part = task.pointer("parts", I64) + task.column * len(StackedMatrix._fields)
    target = tile.follow(I64) + part[0] * TARGET_WORDS
    x, out, inner = task.pointer("x"), task.pointer("out") + part[1], task.stack(max_rank * MAX_HEIGHT)
    with task.when((rank := target[0]) > 0):
        for height in task.each_case(tile[1], range(1, MAX_HEIGHT + 1)):
            rows = [tile[2 + index] for index in range(height)]
            x_rows = [x + row * task.integer("x_stride") for row in rows]
            _shrink(task, x_rows, (target + 1).follow(F32), rank, inner, inputs)
            out_rows = [out + row * task.integer("out_stride") for row in rows]
            _expand(task, out_rows, (target + 2).follow(F32), rank, inner, part[2])


class PackedAdapter(NamedTuple):
    table: Tensor
    factors: list[Tensor]  # that the table points to


class CpuLowRank(LowRank[NativeOp]):
    def __init__(self, max_rows: int, max_rank: int, target: Target | None = None) -> None:
        self._target = target or host_target()
        self._max_rank = max_rank + -max_rank % RANK_STEP
        self._tiles = torch.zeros(max_rows * TILE_WORDS, dtype=torch.int64)
        self._count = Rows(0)
        self._groups: object = None  # keeps alive what the tiles point to

    def hold(self, factors: Mapping[int, Factors], sites: int) -> PackedAdapter:
        lanes, table, kept = self._target.lanes, [[0] * TARGET_WORDS] * sites, []
        for target, (down, up) in factors.items():
            if len(up) > self._max_rank:
                raise ValueError(f"a rank of {len(up)} is above {self._max_rank}")
            padding = -len(up) % RANK_STEP
            down = functional.pad(down.T.float(), (0, 0, 0, padding)).contiguous()
            up = functional.pad(up.float(), (0, -up.shape[1] % lanes, 0, padding))
            up = up.unflatten(1, (-1, lanes)).transpose(0, 1).contiguous()
            table[target] = [len(down), down.data_ptr(), up.data_ptr()]
            kept += [down, up]
        return PackedAdapter(torch.tensor(table, dtype=torch.int64), kept)

    def choose(self, groups: Sequence[tuple[Any, Sequence[int]]]) -> None:
        words: list[int] = []
        for held, rows in groups:
            for first in range(0, len(rows), MAX_HEIGHT):
                tile = rows[first : first + MAX_HEIGHT]
                words += [held.table.data_ptr(), len(tile), *tile, *[0] * (MAX_HEIGHT - len(tile))]
        if words:
            self._tiles[: len(words)] = torch.tensor(words)
        self._count.value, self._groups = len(words) // TILE_WORDS, groups

    def add(self, x: Tensor, out: Tensor, parts: Sequence[StackedMatrix]) -> NativeOp:
        add, grid = kernel(_add, self._target, x.shape[1], self._max_rank), Grid(self._count, 1, len(parts))
        strides = {"x_stride": x.stride(0), "out_stride": out.stride(0)}
        return add.bind(grid, tiles=self._tiles, parts=torch.tensor(parts), x=x, out=out, **strides)

    def gate(self, x: Tensor, out: Tensor, rows: Rows) -> NativeOp:
        return kernel(rowwise.gate, self._target, out.shape[1]).bind(
            Grid(rows, GATED_PER_TASK), x=x, x_stride=x.stride(0), out=out, out_stride=out.stride(0)
        )

    def chain(self, ops: Sequence[NativeOp]) -> NativeOp:
        return reduce(NativeOp.then, ops)
