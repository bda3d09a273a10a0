"""The matrix product: weights in their checkpoint's precision, arithmetic in float32.

Weights are packed into panels of two vectors' worth of outputs, laid out [panel][input][output], so that the inner loop
reads memory strictly in order and holds a tile of rows x 2 sums in registers.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..interface import Consumed, Linear, Rows, keep
from .code import F32, I32, Pointer, Value, Variable
from .compiler import Grid, NativeOp, Task, kernel
from .maths import STORAGE, load_floats, silu
from .memory import CACHE_LINE, Arena
from .target import Target
from .threads import ThreadTeam

# Rows per task: few enough to stay in the second-level cache, enough to hide the reading of the panel.
ROWS_PER_TASK = 96
PREFETCH_BYTES = 4096
PACKED_AT_ONCE = 1 << 20


def _load_weights(source: Pointer, lanes: int, dtype: torch.dtype) -> tuple[Value, Value]:
    if dtype != torch.bfloat16:
        return load_floats(source, lanes), load_floats(source + lanes, lanes)
    # A bfloat16 is the top half of a float32, and the two vectors are interleaved: one load, a shift and a mask.
    pairs = source.to(I32).load(lanes)
    return (pairs << 16).convert("bitcast", F32), (pairs & -(1 << 16)).convert("bitcast", F32)


def _write_output(task: Task, out: Pointer, values: Value, room: Value, accumulate: bool) -> None:
    lanes = task.target.lanes
    with task.when(room >= lanes):
        out.store(out.load(lanes) + values if accumulate else values)
    with task.when(room < lanes), task.loop(0, room) as lane:
        out[lane] = out[lane] + values.lane(lane) if accumulate else values.lane(lane)


def _product(task: Task, dtype: torch.dtype, gated: bool, accumulate: bool) -> None:
    lanes, tallest = task.target.lanes, task.target.accumulators // 2
    depth, x_stride, out_stride = task.integer("inputs"), task.integer("x_stride"), task.integer("out_stride")
    panel_size = depth * (2 * lanes)
    panel = task.pointer("weights", STORAGE[dtype]) + task.column * panel_size
    bias = task.pointer("bias") + task.column * (2 * lanes)
    first_output = task.column * (lanes if gated else 2 * lanes)
    room = task.integer("outputs") - first_output
    results = task.stack(tallest * 2 * lanes)

    # Tiles of near-equal height: a last tile of one row would take as long as one of four.
    rows = task.stop - task.start
    tiles = (rows + (tallest - 1)) // tallest
    with task.loop(0, tiles) as tile:
        top, bottom = (task.start + rows * edge // tiles for edge in (tile, tile + 1))
        x = task.pointer("x") + top * x_stride
        out = task.pointer("out") + (top * out_stride + first_output)
        # With several tiles, each fetches its part of the next panel while it computes on this one.
        pace = (tiles + (2 * lanes - 1)) // tiles
        ahead = panel + (panel_size + tile * pace * depth).where(tiles > 1, PREFETCH_BYTES // dtype.itemsize)
        for height in task.each_case(bottom - top, range(1, tallest + 1)):
            sums = [[Variable((bias + half * lanes).load(lanes)) for half in range(2)] for _ in range(height)]
            x_rows = [x + x_stride * row for row in range(height)]
            with task.loop(0, depth) as k:
                for offset in range(0, 2 * lanes, CACHE_LINE // dtype.itemsize):
                    (ahead + (k * pace + offset)).prefetch()
                weights = _load_weights(panel + k * (2 * lanes), lanes, dtype)
                for x_row, row_sums in zip(x_rows, sums, strict=True):
                    factor = x_row[k]
                    for weight, total in zip(weights, row_sums, strict=True):
                        total.set(weight.times_plus(factor, total))
            for index, total in enumerate(total for row_sums in sums for total in row_sums):
                (results + index * lanes).store(total)
        with task.loop(0, bottom - top) as row:
            low, high = ((results + (row * 2 + half) * lanes).load(lanes) for half in range(2))
            for half, values in enumerate([silu(low) * high] if gated else [low, high]):
                _write_output(task, out + (row * out_stride + half * lanes), values, room - half * lanes, accumulate)


def _scatter(source: Tensor, vectors: Tensor, first: int, consumed: Consumed) -> None:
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


class PackedLinear(Linear[NativeOp]):
    def __init__(
        self,
        inputs: int,
        outputs: int,
        gated: bool,
        dtype: torch.dtype,
        target: Target,
        team: ThreadTeam,
        arena: Arena,
    ) -> None:
        self._gated, self._target, self._team = gated, target, team
        lanes = target.lanes
        self.inputs, self.outputs = inputs, outputs
        panels = -(-self.outputs // (lanes if gated else 2 * lanes))
        self._weights = arena.zeros(panels, self.inputs, 2 * lanes, dtype=dtype)
        if dtype == torch.bfloat16:
            self._vectors = self._weights.unflatten(2, (lanes, 2)).permute(0, 3, 2, 1)
        else:
            self._vectors = self._weights.unflatten(2, (2, lanes)).permute(0, 2, 3, 1)
        self._bias = torch.zeros(panels, 2, lanes, 1)

    def fill(self, parts: Sequence[Tensor], bias: Tensor | None, consumed: Consumed) -> None:
        self._place(parts, self._vectors, consumed)
        if bias is not None:
            self._place(bias[:, None].split([len(part) for part in parts]), self._bias, keep)

    def _place(self, parts: Sequence[Tensor], vectors: Tensor, consumed: Consumed) -> None:
        first = 0
        for index, part in enumerate(parts):
            if self._gated:  # A gate sits beside the output that it gates.
                _scatter(part, vectors[:, index : index + 1], 0, consumed)
            else:
                _scatter(part, vectors, first, consumed)
                first += len(part)

    def multiply(self, x: Tensor, out: Tensor, rows: Rows, *, accumulate: bool = False) -> NativeOp:
        if x.shape[1] != self.inputs or out.shape[1] != self.outputs:
            raise ValueError(f"a {self.inputs} x {self.outputs} product cannot map {x.shape} to {out.shape}")
        return kernel(_product, self._target, self._weights.dtype, self._gated, accumulate).bind(
            Grid(rows, ROWS_PER_TASK, self._weights.shape[0]),
            x=x,
            x_stride=x.stride(0),
            out=out,
            out_stride=out.stride(0),
            weights=self._weights,
            bias=self._bias,
            inputs=self.inputs,
            outputs=self.outputs,
        )

    def __call__(self, x: Tensor) -> Tensor:
        flat = x.reshape(-1, x.shape[-1]).float().contiguous()
        out = torch.empty(*x.shape[:-1], self.outputs)
        self._team.program([self.multiply(flat, out.view(-1, self.outputs), Rows(flat.shape[0]))])()
        return out

    def lookup(self, ids: Tensor) -> Tensor:
        lanes = self._target.lanes
        rows: Tensor = self._vectors[ids // (2 * lanes), ids // lanes % 2, ids % lanes]
        return rows.float()
