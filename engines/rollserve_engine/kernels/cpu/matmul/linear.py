"""The matrix product: weights in their checkpoint's precision, arithmetic in float32.

Weights are packed into panels of two vectors' worth of outputs, laid out [panel][input][output], so that the inner loop
reads memory strictly in order and holds a tile of rows x 2 sums in registers.
"""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ...interface import Consumed, Linear, Rows, no_op
from ..jit.code import F32, I32, Pointer, Value, Variable
from ..jit.compiler import Grid, KernelBody, NativeOp, kernel
from ..jit.maths import STORAGE, load_floats, silu
from ..jit.target import Target
from ..jit.threads import ThreadTeam
from ..memory import CACHE_LINE, Arena

# Rows per task: few enough to stay in the second-level cache, enough to hide the reading of the panel.
ROWS_PER_TASK = 96
PREFETCH_BYTES = 4096
PACKED_AT_ONCE = 1 << 20
REUSABLE_ROWS = 256  # With more rows, the time to bind an operation is negligible.


def _load_weights(source: Pointer, lanes: int, dtype: torch.dtype) -> tuple[Value, Value]:
    if dtype != torch.bfloat16:
        return load_floats(source, lanes), load_floats(source + lanes, lanes)
    # A bfloat16 is the top half of a float32, and the two vectors are interleaved: one load, a shift and a mask.
    pairs = source.to(I32).load(lanes)
    return (pairs << 16).convert("bitcast", F32), (pairs & -(1 << 16)).convert("bitcast", F32)


def _write_output(task: KernelBody, out: Pointer, values: Value, remaining: Value) -> None:
    lanes, accumulate = task.target.lanes, task.integer("accumulate")
    with task.when(remaining >= lanes):
        for adds in task.each_case(accumulate, range(2)):
            out.store(out.load(lanes) + values if adds else values)
    with task.when(remaining < lanes), task.loop(0, remaining) as lane:
        out[lane] = out[lane].where(accumulate > 0, 0.0) + values.lane(lane)


def tiles_of(task: KernelBody, max_height: int) -> Iterator[tuple[Value, Value, Value, Value]]:
    """Yields (index, tile count, first row, end row). Rows are split evenly: one row costs as much as four."""
    rows = task.stop - task.start
    tiles = (rows + (max_height - 1)) // max_height
    with task.loop(0, tiles) as tile:
        yield tile, tiles, task.start + rows * tile // tiles, task.start + rows * (tile + 1) // tiles


def write_row(task: KernelBody, row: Value, low: Value, high: Value) -> None:
    """Store one row's two vectors of a panel. Gating and accumulating are run-time flags, so it compiles once."""
    lanes = task.target.lanes
    for gated in task.each_case(task.integer("gated"), range(2)):
        first_output = task.column * (lanes if gated else 2 * lanes)
        out = task.pointer("out") + (row * task.integer("out_stride") + first_output)
        remaining = task.integer("outputs") - first_output
        for half, values in enumerate([silu(low) * high] if gated else [low, high]):
            _write_output(task, out + half * lanes, values, remaining - half * lanes)


def _product(task: KernelBody, dtype: torch.dtype) -> None:
    lanes, max_height = task.target.lanes, task.target.accumulators // 2
    depth, x_stride = task.integer("inputs"), task.integer("x_stride")
    panel_size = depth * (2 * lanes)
    panel = task.pointer("weights", STORAGE[dtype]) + task.column * panel_size
    bias = task.pointer("bias") + task.column * (2 * lanes)
    results = task.stack(max_height * 2 * lanes)

    for tile, tiles, top, bottom in tiles_of(task, max_height):
        x = task.pointer("x") + top * x_stride
        # With several tiles, each prefetches its part of the next panel while it computes on this one.
        prefetch_step = (tiles + (2 * lanes - 1)) // tiles
        distance = (panel_size + tile * prefetch_step * depth).where(tiles > 1, PREFETCH_BYTES // dtype.itemsize)
        prefetch_from = panel + distance
        for height in task.each_case(bottom - top, range(1, max_height + 1)):
            sums = [[Variable((bias + half * lanes).load(lanes)) for half in range(2)] for _ in range(height)]
            x_rows = [x + x_stride * row for row in range(height)]
            with task.loop(0, depth) as k:
                for offset in range(0, 2 * lanes, CACHE_LINE // dtype.itemsize):
                    (prefetch_from + (k * prefetch_step + offset)).prefetch()
                weights = _load_weights(panel + k * (2 * lanes), lanes, dtype)
                for x_row, row_sums in zip(x_rows, sums, strict=True):
                    factor = x_row[k]
                    for weight, total in zip(weights, row_sums, strict=True):
                        total.set(weight.fma(factor, total))
            for index, total in enumerate(total for row_sums in sums for total in row_sums):
                (results + index * lanes).store(total)
        with task.loop(0, bottom - top) as row:
            low, high = ((results + (row * 2 + half) * lanes).load(lanes) for half in range(2))
            write_row(task, top + row, low, high)


def scatter(source: Tensor, vectors: Tensor, first: int, consumed: Consumed) -> None:
    """Copy a matrix into `vectors` [panel, vector, lane, input], whose first three axes count its rows from `first`."""
    per_panel = vectors.shape[1] * vectors.shape[2]
    step = per_panel * max(1, PACKED_AT_ONCE // (per_panel * source.shape[1]))
    done = 0
    while done < len(source):
        panel, offset = divmod(first + done, per_panel)
        count = min(step, (len(source) - done) // per_panel * per_panel)
        if count and not offset:
            target = vectors[panel : panel + count // per_panel]
            target.copy_(source[done : done + count].unflatten(0, target.shape[:3]))
        else:
            count = 1
            vectors[(panel, *divmod(offset, vectors.shape[2]))] = source[done]
        consumed(source[done : done + count])
        done += count


class PanelLinear(Linear[NativeOp]):
    """What the float and the integer product share."""

    def __init__(self, inputs: int, outputs: int, gated: bool, target: Target, team: ThreadTeam) -> None:
        self.inputs, self.outputs = inputs, outputs
        self._gated, self._target, self._team = gated, target, team
        self._rows = Rows(0)
        self._panels = -(-outputs // (target.lanes if gated else 2 * target.lanes))
        self._bias = torch.zeros(self._panels, 2, target.lanes, 1)

    def __getstate__(self) -> dict[str, Any]:
        """Without what holds this process's addresses."""
        return {name: value for name, value in vars(self).items() if name != "_reusable"}

    def fill(self, parts: Sequence[Tensor], bias: Tensor | None, consumed: Consumed) -> None:
        self._fill_weights(parts, consumed)
        if bias is not None:
            self._place(bias[:, None].split([len(part) for part in parts]), self._bias, no_op)

    @abstractmethod
    def _fill_weights(self, parts: Sequence[Tensor], consumed: Consumed) -> None: ...

    def _place(self, parts: Sequence[Tensor], vectors: Tensor, consumed: Consumed) -> None:
        """Gated, a panel holds a vector of gates and the vector that they gate."""
        first = 0
        for index, part in enumerate(parts):
            target, start = (vectors[:, index : index + 1], 0) if self._gated else (vectors, first)
            scatter(part, target, start, consumed)
            first += len(part)

    def multiply(self, x: Tensor, out: Tensor, rows: Rows, *, accumulate: bool = False) -> NativeOp:
        if x.shape[1] != self.inputs or out.shape[1] != self.outputs:
            raise ValueError(f"a {self.inputs} x {self.outputs} product cannot map {x.shape} to {out.shape}")
        shared = {"out": out, "out_stride": out.stride(0), "bias": self._bias, "outputs": self.outputs}
        shared |= {"gated": self._gated, "accumulate": accumulate}
        return self._bind(x, Grid(rows, ROWS_PER_TASK, self._panels), shared)

    @abstractmethod
    def _bind(self, x: Tensor, grid: Grid, shared: dict[str, Any]) -> NativeOp: ...

    def __call__(self, x: Tensor) -> Tensor:
        *leading, inputs = x.shape
        x, out = x.float().contiguous(), torch.empty(*leading, self.outputs)
        self._rows.value = rows = math.prod(leading)
        if rows <= REUSABLE_ROWS and inputs == self.inputs:
            self._reusable(x.data_ptr(), out.data_ptr())
        else:
            self._team.program([self.multiply(x.view(rows, inputs), out.view(rows, self.outputs), self._rows)])()
        return out

    @cached_property
    def _reusable(self) -> Callable[..., None]:
        x, out = (torch.empty(REUSABLE_ROWS, width, device="meta") for width in (self.inputs, self.outputs))
        return self._team.reusable(self.multiply(x, out, self._rows), "x", "out")


class PackedLinear(PanelLinear):
    def __init__(
        self, inputs: int, outputs: int, gated: bool, dtype: torch.dtype, target: Target, team: ThreadTeam, arena: Arena
    ) -> None:
        super().__init__(inputs, outputs, gated, target, team)
        self._weights = arena.zeros(self._panels, inputs, 2 * target.lanes, dtype=dtype)

    @property
    def _vectors(self) -> Tensor:
        panels, inputs, _ = self._weights.shape
        if self._weights.dtype == torch.bfloat16:
            return self._weights.view(panels, inputs, -1, 2).permute(0, 3, 2, 1)
        return self._weights.view(panels, inputs, 2, -1).permute(0, 2, 3, 1)

    def _fill_weights(self, parts: Sequence[Tensor], consumed: Consumed) -> None:
        self._place(parts, self._vectors, consumed)

    def _bind(self, x: Tensor, grid: Grid, shared: dict[str, Any]) -> NativeOp:
        product = kernel(_product, self._target, self._weights.dtype)
        return product.bind(grid, x=x, x_stride=x.stride(0), weights=self._weights, inputs=self.inputs, **shared)

    def lookup(self, ids: Tensor) -> Tensor:
        lanes = self._target.lanes
        rows: Tensor = self._vectors[ids // (2 * lanes), ids // lanes % 2, ids % lanes]
        return rows.float()
