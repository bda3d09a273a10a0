"""A mixture of experts. A step's rows are sorted by expert, and only the chosen experts' weights are read.

Each expert's product is bound as any other is, over the sorted rows. One operation then runs them all: each of its
tasks calls one expert's kernel on a tile of that expert's rows. So a step costs nothing for an expert that is idle.
"""

import math
from collections.abc import Sequence
from ctypes import addressof
from functools import reduce

import torch
from torch import Tensor

from ..interface import Linear, Router, Routing, Rows
from .jit import maths
from .jit.code import I64, Variable
from .jit.compiler import COLUMNS, FUNCTION, RECORD_WORDS, TASK_SIGNATURE, Grid, KernelBody, NativeOp, kernel
from .jit.target import Target
from .matmul.linear import ROWS_PER_TASK as TILE_ROWS
from .rowwise import ROWS_PER_TASK, row_of

TILE_EXPERT, TILE_START, TILE_STOP, TILE_WORDS = range(4)


def _choose(task: KernelBody, experts: int, top_k: int, normalized: bool) -> None:
    """Each row's likeliest experts, the first among equals, and their weights. A NaN spoils only its own row."""
    left = task.stack(experts)
    with task.loop(task.start, task.stop) as row:
        logits = row_of(task, "logits", row)
        chosen, weights = task.pointer("chosen", I64) + row * top_k, task.pointer("weights") + row * top_k
        with task.loop(0, experts) as expert:
            left[expert] = logits[expert]
        with task.loop(0, top_k) as rank:
            best = Variable(task.value(0))
            highest = Variable(left[0])
            with task.loop(1, experts) as expert:
                best.set(expert.where(left[expert] > highest, best))
                highest.set(highest.at_least(left[expert]))
            chosen[rank], left[best] = best, -math.inf
            weights[rank] = maths.exp(logits[best] - logits[chosen[0]])
        total = Variable(task.floats(0.0, None))
        with task.loop(0, top_k if normalized else experts) as index:
            total.set(total + (weights[index] if normalized else maths.exp(logits[index] - logits[chosen[0]])))
        with task.loop(0, top_k) as rank:
            weights[rank] = weights[rank] / total * task.pointer("scales")[chosen[rank]]


def _sort(task: KernelBody, experts: int, top_k: int) -> None:
    """A counting sort, in one task. It gives each choice its place, and cuts each expert's places into tiles."""
    count, chosen = task.pointer("rows", I64).load() * top_k, task.pointer("chosen", I64)
    following, tiles, first = task.stack(experts, I64), Variable(task.value(0)), Variable(task.value(0))
    with task.loop(0, experts) as expert:
        following[expert] = 0
    with task.loop(0, count) as choice:
        following[chosen[choice]] = following[chosen[choice]] + 1
    with task.loop(0, experts) as expert:
        end = first + following[expert]
        following[expert] = first
        with task.loop(first + 0, end, TILE_ROWS) as start:
            tile = task.pointer("tiles", I64) + tiles * TILE_WORDS
            tile[TILE_EXPERT], tile[TILE_START], tile[TILE_STOP] = expert, start, (start + TILE_ROWS).at_most(end)
            tiles.set(tiles + 1)
        first.set(end)
    with task.loop(0, count) as choice:
        task.pointer("places", I64)[choice] = place = following[chosen[choice]]
        following[chosen[choice]] = place + 1
    task.pointer("tile_count", I64)[0], task.pointer("sorted_rows", I64)[0] = tiles, count


def _spread(task: KernelBody, width: int, top_k: int) -> None:
    with task.loop(task.start, task.stop) as row, task.loop(0, top_k) as rank:
        x, out = row_of(task, "x", row), row_of(task, "out", task.pointer("places", I64)[row * top_k + rank])
        for offset, count in task.each_vector(width, task.target.lanes):
            (out + offset).store((x + offset).load(count))


def _call_expert(task: KernelBody) -> None:
    tile = task.pointer("tiles", I64) + task.start * TILE_WORDS
    record = task.pointer("records", I64) + tile[TILE_EXPERT] * RECORD_WORDS
    with task.when(task.column < record[COLUMNS]):
        function = record[FUNCTION].convert("inttoptr", TASK_SIGNATURE.as_pointer())
        arguments = [tile[TILE_START], tile[TILE_STOP], task.column, task.thread]
        task.builder.call(function.node, [record.node, *(argument.node for argument in arguments)])


def _combine(task: KernelBody, width: int, top_k: int, accumulate: bool) -> None:
    """In the order of a row's own choices, so its sum does not depend on the other rows."""
    with task.loop(task.start, task.stop) as row:
        out, first = row_of(task, "out", row), row * top_k
        sources = [row_of(task, "x", task.pointer("places", I64)[first + rank]) for rank in range(top_k)]
        weights = [task.pointer("weights")[first + rank] for rank in range(top_k)]
        for offset, count in task.each_vector(width, task.target.lanes):
            total = (out + offset).load(count) if accumulate else task.floats(0.0, count)
            for source, weight in zip(sources, weights, strict=True):
                total = (source + offset).load(count).fma(weight, total)
            (out + offset).store(total)


class CpuRouter(Router[NativeOp]):
    """Each layer needs its own: a thread that lags behind may still read an earlier layer's counts."""

    def __init__(self, routing: Routing, max_rows: int, target: Target) -> None:
        self._routing, self._target = routing, target
        self.sorted_rows, self._tile_count = Rows(0), Rows(0)
        choices = max_rows * routing.top_k
        self._tables: dict[str, Tensor | float] = {
            "chosen": torch.zeros(choices, dtype=torch.int64),
            "places": torch.zeros(choices, dtype=torch.int64),
            "weights": torch.zeros(choices),
            "tiles": torch.zeros(routing.experts + choices // TILE_ROWS, TILE_WORDS, dtype=torch.int64),
            "scales": torch.ones(routing.experts) if routing.scales is None else routing.scales.float().clone(),
        }

    def _between(self, x: Tensor, out: Tensor) -> dict[str, Tensor | float]:
        return self._tables | {"x": x, "x_stride": x.stride(0), "out": out, "out_stride": out.stride(0)}

    def route(self, logits: Tensor, x: Tensor, out: Tensor, rows: Rows) -> NativeOp:
        (experts, top_k, normalized, _), grid = self._routing, Grid(rows, ROWS_PER_TASK)
        choose = kernel(_choose, self._target, experts, top_k, normalized)
        counts = {"rows": rows, "tile_count": self._tile_count, "sorted_rows": self.sorted_rows}
        addresses = {name: addressof(count) for name, count in counts.items()}
        ops = [
            choose.bind(grid, logits=logits, logits_stride=logits.stride(0), **self._tables),
            kernel(_sort, self._target, experts, top_k).bind(Grid(Rows(1), 1), **self._tables, **addresses),
            kernel(_spread, self._target, x.shape[1], top_k).bind(grid, **self._between(x, out)),
        ]
        return reduce(NativeOp.then, ops).keeping(counts)

    def multiply(self, experts: Sequence[Linear[NativeOp]], x: Tensor, out: Tensor) -> NativeOp:
        products = [expert.multiply(x, out, self.sorted_rows) for expert in experts]
        # A product is a few operations, and more if its matrices mix formats. A record of zeros does nothing.
        size = max(len(product.record) for product in products)
        words = bytearray().join(product.record.ljust(size, b"\0") for product in products)
        records = torch.frombuffer(words, dtype=torch.int64).view(len(experts), -1, RECORD_WORDS)
        call = kernel(_call_expert, self._target)
        ops = [
            call.bind(Grid(self._tile_count, 1, int(own[:, COLUMNS].max())), records=own.contiguous(), **self._tables)
            for own in records.unbind(1)
        ]
        return reduce(NativeOp.then, ops).keeping([product.owners for product in products])

    def combine(self, x: Tensor, out: Tensor, rows: Rows, *, accumulate: bool) -> NativeOp:
        combine = kernel(_combine, self._target, x.shape[1], self._routing.top_k, accumulate)
        return combine.bind(Grid(rows, ROWS_PER_TASK), **self._between(x, out))
