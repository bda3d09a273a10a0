"""Collectives for the ranks of one machine, which run inside the kernels' program.

An exchange is three operations: each rank copies its rows to a buffer of its own, waits at a barrier, and reads every
rank's buffer. A rank has two buffers and takes them in turn, so one barrier is enough: whoever has passed the next one
knows that all have finished reading.
"""

import ctypes
import mmap
import select
from array import array
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from ..collectives import Collectives, Partition
from ..interface import Rows
from .jit.code import I32, I64, Pointer, Value, Variable
from .jit.compiler import Grid, Kernel, KernelBody, NativeOp, kernel
from .jit.target import host_target
from .jit.threads import LINE, ThreadTeam, pause
from .rowwise import ROWS_PER_TASK, row_of

BUFFER_BYTES = 16 << 20  # A page costs nothing until it is written. More than this goes in several rounds.
# Each rank has a cache line with the number of barriers that it has reached, and one that says whether it sleeps.
ARRIVALS, SLEEPS, RANK_WORDS = 0, LINE, 2 * LINE
SPINS_BEFORE_SLEEP = 10_000  # a few tenths of a millisecond, against which the time to wake is small
GONE, SILENT = 1, 2  # why a barrier gave up
REVENTS_SHIFT = 48  # in a `struct pollfd`, taken as one word


def region_bytes(ranks: int) -> int:
    return ranks * (2 * BUFFER_BYTES + RANK_WORDS * 8)


def _words_of(task: KernelBody, rank: Value | int) -> Pointer:
    return task.pointer("words", I64) + task.value(rank) * RANK_WORDS


def _sleep(task: KernelBody, arrivals: Pointer, wanted: Value) -> None:
    """Until another rank arrives. A socket to a dead rank wakes it too."""
    sleeps, watched = _words_of(task, task.integer("rank")) + SLEEPS, task.pointer("watched", I64)
    failure, timeout = task.pointer("failure", I64), task.integer("timeout").convert("trunc", I32)
    sleeps.atomic("xchg", 1)
    with task.when(arrivals.atomic_load() < wanted):  # It may have arrived before it could see the flag.
        ready = task.call("poll", I32, watched.node, task.integer("watched_count").node, timeout.node)
        task.call("eventfd_read", I32, watched.to(I32).load().node, task.stack(1, I64).node)
        with task.when(arrivals.atomic_load() < wanted):
            failure[0] = task.value(SILENT).where(ready.equals(0), 0)
            with task.loop(1, task.integer("watched_count")) as index:
                failure[0] = task.value(GONE).where(watched[index] >> REVENTS_SHIFT > 0, failure[0])
    sleeps.atomic("xchg", 0)


def _barrier(task: KernelBody) -> None:
    """After a failure it waits no more, so that the program comes to its end."""
    ranks, failure = task.integer("ranks"), task.pointer("failure", I64)
    with task.when(task.pointer("rows", I64).load() > task.integer("first")):
        wanted = (_words_of(task, task.integer("rank")) + ARRIVALS).atomic("add", 1) + 1
        with task.loop(0, ranks) as other, task.when((_words_of(task, other) + SLEEPS).atomic_load() > 0):
            task.call("eventfd_write", I32, task.pointer("events", I32)[other].node, I64(1))
        spins = Variable(task.value(0))
        with task.loop(0, ranks) as other:
            arrivals = _words_of(task, other) + ARRIVALS
            with task.repeat_while(lambda: (arrivals.atomic_load() < wanted) & failure[0].equals(0)):
                pause(task)
                spins.set(spins + 1)
                with task.when(spins > SPINS_BEFORE_SLEEP):
                    _sleep(task, arrivals, wanted)


@contextmanager
def _each_row(task: KernelBody, ahead: int) -> Iterator[tuple[Value, Pointer]]:
    """Those of this round, each with its place in rank 0's buffer. The barrier is `ahead`, or has been passed."""
    turn = (_words_of(task, task.integer("rank"))[ARRIVALS] + ahead) & 1
    buffer, first = task.pointer("buffers") + turn * (BUFFER_BYTES // 4), task.integer("first")
    with task.loop(task.start.at_least(first), task.stop.at_most(task.integer("end"))) as row:
        yield row, buffer + (row - first) * task.integer("stride")


def _of_rank(row: Pointer, rank: Value | int) -> Pointer:
    return row + rank * (2 * BUFFER_BYTES // 4)


def _publish(task: KernelBody, width: int) -> None:
    with _each_row(task, 1) as (row, shared):
        x, own = row_of(task, "x", row), _of_rank(shared, task.integer("rank"))
        for offset, count in task.each_vector(width, task.target.lanes):
            (own + offset).store((x + offset).load(count))


def _write(out: Pointer, values: Value, accumulate: bool) -> None:
    out.store(out.load(values.lanes) + values if accumulate else values)


def _sum(task: KernelBody, width: int, ranks: int, accumulate: bool) -> None:
    """In the order of the ranks, so that all get the same bits, in any batch."""
    with _each_row(task, 0) as (row, shared):
        out = row_of(task, "out", row)
        for offset, count in task.each_vector(width, task.target.lanes):
            parts = [(_of_rank(shared, rank) + offset).load(count) for rank in range(ranks)]
            _write(out + offset, reduce(Value.__add__, parts), accumulate)


def _concatenate(task: KernelBody, bounds: tuple[int, ...], accumulate: bool) -> None:
    with _each_row(task, 0) as (row, shared):
        for rank, (start, stop) in enumerate(pairwise(bounds)):
            out = row_of(task, "out", row) + start
            for offset, count in task.each_vector(stop - start, task.target.lanes):
                _write(out + offset, (_of_rank(shared, rank) + offset).load(count), accumulate)


class SharedMemoryCollectives(Collectives[NativeOp]):
    description = "shared memory"

    def __init__(
        self, region: mmap.mmap, rank: int, events: Sequence[int], sockets: Sequence[int], timeout: float
    ) -> None:
        """`events` has an eventfd for each rank, which wakes it. One of the `sockets` closes when a rank dies."""
        self.rank, self.size, self._target = rank, len(events), host_target()
        self._region, self._failure = memoryview(region).cast("q"), ctypes.c_int64(0)
        self._words_start = self.size * 2 * BUFFER_BYTES // 8
        words = torch.frombuffer(region, dtype=torch.int64)
        watched = torch.tensor([descriptor | select.POLLIN << 32 for descriptor in (events[rank], *sockets)])
        self._arguments: dict[str, Any] = {"buffers": words, "words": words[self._words_start :], "rank": rank}
        self._arguments |= {"ranks": self.size, "events": torch.tensor(events, dtype=torch.int32)}
        self._arguments |= {"watched": watched, "watched_count": len(watched)}
        self._arguments |= {"failure": ctypes.addressof(self._failure), "timeout": int(min(timeout * 1000, 2**31 - 1))}
        self._wait_for_all = ThreadTeam(1).program([self._bind_barrier(Rows(1), 0)])

    @property
    def failure(self) -> str | None:
        """Once there is one, every result is wrong."""
        return {GONE: "its process has ended", SILENT: "it has stalled"}.get(self._failure.value)

    def _bind_barrier(self, rows: Rows, first: int) -> NativeOp:
        barrier, grid = kernel(_barrier, self._target), Grid(Rows(1), 1)
        return barrier.bind(grid, rows=ctypes.addressof(rows), first=first, **self._arguments).keeping((rows, self))

    def _exchange(self, x: Tensor, out: Tensor, rows: Rows, widest: int, read: Kernel) -> NativeOp:
        publish, grid = kernel(_publish, self._target, x.shape[1]), Grid(rows, ROWS_PER_TASK)
        arguments: dict[str, Any] = {"x": x, "x_stride": x.stride(0), "out": out, "out_stride": out.stride(0)}
        at_once, ops = BUFFER_BYTES // (4 * widest), []
        for first in range(0, len(x), at_once):
            own: dict[str, Any] = (
                self._arguments | arguments | {"first": first, "end": first + at_once, "stride": widest}
            )
            ops += [publish.bind(grid, **own), self._bind_barrier(rows, first), read.bind(grid, **own)]
        return reduce(NativeOp.then, ops)

    def all_reduce(self, x: Tensor, out: Tensor, rows: Rows, *, accumulate: bool = False) -> NativeOp:
        return self._exchange(x, out, rows, x.shape[1], kernel(_sum, self._target, x.shape[1], self.size, accumulate))

    def all_gather(
        self, x: Tensor, out: Tensor, rows: Rows, columns: Partition, *, accumulate: bool = False
    ) -> NativeOp:
        widest = max(stop - start for start, stop in pairwise(columns.bounds))
        return self._exchange(x, out, rows, widest, kernel(_concatenate, self._target, columns.bounds, accumulate))

    def broadcast(self, numbers: Sequence[int]) -> list[int]:
        """Rank 0's numbers, on every rank. Each round begins with how many are left."""
        received: list[int] = []
        room = BUFFER_BYTES // 8 - 1
        while True:
            turn = (self._region[self._words_start + self.rank * RANK_WORDS + ARRIVALS] + 1) & 1
            buffer = self._region[turn * BUFFER_BYTES // 8 :]
            if self.rank == 0:
                part = array("q", [len(numbers) - len(received), *numbers[len(received) : len(received) + room]])
                buffer[: len(part)] = part
            self._wait_for_all()
            left = 0 if self.failure else buffer[0]
            received += buffer[1 : 1 + min(left, room)].tolist()
            if left <= room:
                return received
