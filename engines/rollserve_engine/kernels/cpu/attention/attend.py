"""The attention kernel. Query heads that share a key head go together, so keys and values are read once for all."""

import math
from dataclasses import dataclass

import torch

from ...interface import BLOCK_SIZE, CacheShape
from ..jit.code import I32, Pointer, Value, Variable
from ..jit.compiler import KernelBody
from ..jit.maths import exp, load_floats, tanh
from ..memory import CACHE_LINE
from .layout import Head

QUERIES_AT_ONCE = 6
MAX_VECTORS = 4  # per query, in either product
BLOCKS_AHEAD = 4


@dataclass
class Queries:
    """Up to QUERIES_AT_ONCE consecutive (token, query head) pairs of a tile, and the blocks that they can see."""

    task: KernelBody
    head: Head
    group: int
    first: Value
    count: Value

    def __post_init__(self) -> None:
        self.last_position = self.position(self.count - 1).at_least(self.head.visible)
        self.first_block = (self.position(0) - self.task.integer("window") + 1).at_least(0) // BLOCK_SIZE
        self.end_block = self.last_position // BLOCK_SIZE + 1

    def position(self, query: Value | int) -> Value:
        return self.head.position + (self.first + query) // self.group

    def query_head(self, query: Value | int) -> Value:
        return self.task.column * self.group + (self.first + query) % self.group

    def locate(self, name: str, query: int, width: int) -> Pointer:
        row = self.head.row + (self.first + query) // self.group
        return self.task.pointer(name) + (row * self.task.integer(f"{name}_stride") + self.query_head(query) * width)

    def scores(self, query: Value | int) -> Pointer:
        line = self.task.thread * QUERIES_AT_ONCE + query
        return self.task.pointer("scores") + line * self.task.integer("scores_stride")

    def ahead(self, block: Value, *, values: bool) -> Pointer:
        """What to prefetch while reading a block. The keys are followed by the values, and then by the next head.

        Blocks lie scattered, so the processor cannot predict them.
        """
        head, count = self.head, self.end_block - self.first_block
        later = block + count.at_most(BLOCKS_AHEAD)
        wraps = later >= self.end_block
        start = head.start((later - count).where(wraps, later).at_most(self.end_block - 1))
        own, following = (head.key_bytes, head.bytes) if values else (0, head.key_bytes)
        return start + self.task.value(following).where(wraps, own)

    def vectors_per_query(self, count: int) -> int:
        budget = self.task.target.accumulators * self.task.target.lanes // BLOCK_SIZE
        return max(1, min(MAX_VECTORS, budget // count))


def _score(task: KernelBody, queries: Queries, count: int) -> None:
    head, n_blocks = queries.head, queries.vectors_per_query(count)
    width = head.shape.key_width
    per_line = CACHE_LINE // (BLOCK_SIZE * head.dtype.itemsize)  # dimensions
    q = [queries.locate("q", query, width) for query in range(count)]
    with task.loop(queries.first_block, queries.end_block, n_blocks) as block:
        # Past the end the last block is scored again, into spare room that nothing reads.
        blocks = [(block + index).at_most(queries.end_block - 1) for index in range(n_blocks)]
        keys = [head.keys(own) for own in blocks]
        ahead = [queries.ahead(block + index, values=False) for index in range(n_blocks)]
        sums = [[Variable(task.floats(0.0, BLOCK_SIZE)) for _ in keys] for _ in q]
        for first, dimensions in task.each_vector(width, per_line):
            for start in ahead:
                (start + first * -(-head.key_bytes // width)).prefetch()
            for dimension in range(dimensions):
                columns = [load_floats(key + first * BLOCK_SIZE + dimension * BLOCK_SIZE, BLOCK_SIZE) for key in keys]
                _accumulate(sums, [(row + first)[dimension] for row in q], columns)
        for index, own in enumerate(blocks):
            scales = (
                head.key_scales(own).load(BLOCK_SIZE) * task.real("scale") if head.has_scales else task.real("scale")
            )
            for query, totals in enumerate(sums):
                (queries.scores(query) + (block + index) * BLOCK_SIZE).store(totals[index] * scales)


def _prefetch_first_keys(task: KernelBody, queries: Queries) -> None:
    with task.loop(queries.first_block, (queries.first_block + BLOCKS_AHEAD).at_most(queries.end_block)) as block:
        start = queries.head.start(block)
        with task.loop(0, queries.head.key_bytes, CACHE_LINE) as offset:
            (start + offset).prefetch()


def _accumulate(sums: list[list[Variable]], factors: list[Value], vectors: list[Value]) -> None:
    for factor, totals in zip(factors, sums, strict=True):
        for vector, total in zip(vectors, totals, strict=True):
            total.set(vector.fma(factor, total))


def _softmax(task: KernelBody, queries: Queries, query: Value, capped: bool, sinks: bool) -> Value:
    """Turn one query's scores into weights, and give the sum by which they are still to be divided."""
    scores, position = queries.scores(query), queries.position(query)
    sink = task.pointer("sinks")[queries.query_head(query)] if sinks else task.floats(-math.inf, None)
    first, end = queries.first_block * BLOCK_SIZE, queries.end_block * BLOCK_SIZE
    highest = Variable(sink.broadcast(BLOCK_SIZE))
    window, last = task.integer("window"), position.at_least(queries.head.visible)
    with task.loop(first, end, BLOCK_SIZE) as offset:
        values = Variable((scores + offset).load(BLOCK_SIZE))
        if capped:
            values.set(tanh(values / task.real("softcap")) * task.real("softcap"))
            (scores + offset).store(values)
        with task.when((offset + BLOCK_SIZE > last) | (position - offset >= window)):
            distance = (position - offset).convert("trunc", I32) - task.iota(BLOCK_SIZE)
            nearest, farthest = (limit.convert("trunc", I32) for limit in (position - last, window))
            values.set(values.where((distance >= nearest) & (distance < farthest), -math.inf))
            (scores + offset).store(values)
        highest.set(highest.at_least(values))
    best = highest.reduce(Value.at_least)
    total = Variable(task.floats(0.0, BLOCK_SIZE))
    with task.loop(first, end, BLOCK_SIZE) as offset:
        weights = exp((scores + offset).load(BLOCK_SIZE) - best)
        total.set(total + weights)
        if queries.head.has_scales:
            weights *= queries.head.value_scales(offset // BLOCK_SIZE).load(BLOCK_SIZE)
        (scores + offset).store(weights)
    return total.reduce(Value.__add__) + exp(sink - best) if sinks else total.reduce(Value.__add__)


def _weighted_sum(task: KernelBody, queries: Queries, count: int, divisors: Pointer) -> None:
    head, width = queries.head, queries.head.shape.value_width
    weights, per_slot = [queries.scores(query) for query in range(count)], (head.bytes - head.key_bytes) // BLOCK_SIZE
    for start, span in task.each_vector(width, queries.vectors_per_query(count) * BLOCK_SIZE):
        pieces = [(start + offset, min(BLOCK_SIZE, span - offset)) for offset in range(0, span, BLOCK_SIZE)]
        sums = [[Variable(task.floats(0.0, lanes)) for _, lanes in pieces] for _ in weights]
        with task.loop(queries.first_block, queries.end_block) as block:
            values, base, ahead = head.values(block), block * BLOCK_SIZE, queries.ahead(block, values=True)
            # Slots after the last token may hold another request's NaN, which a zero weight does not cancel.
            with task.loop(0, (queries.last_position + 1 - base).at_most(BLOCK_SIZE)) as slot:
                for offset in range(0, per_slot, CACHE_LINE):
                    (ahead + (slot * per_slot + offset)).prefetch()
                vectors = [load_floats(values + (slot * width + offset), lanes) for offset, lanes in pieces]
                _accumulate(sums, [line[base + slot] for line in weights], vectors)
        for query, totals in enumerate(sums):
            out, factor = queries.locate("out", query, width), 1.0 / divisors[query]
            for (offset, _), total in zip(pieces, totals, strict=True):
                (out + offset).store(total * factor)


def attend(task: KernelBody, shape: CacheShape, dtype: torch.dtype, group: int, capped: bool, sinks: bool) -> None:
    head = Head(task, task.start, shape, dtype)
    divisors = task.stack(QUERIES_AT_ONCE)
    pairs, unit = head.length * group, math.gcd(group, QUERIES_AT_ONCE)
    possible_counts = range(unit, QUERIES_AT_ONCE + 1, unit)
    with task.loop(0, pairs, QUERIES_AT_ONCE) as first:
        queries = Queries(task, head, group, first, (pairs - first).at_most(QUERIES_AT_ONCE))
        with task.when(first.equals(0)):
            _prefetch_first_keys(task, queries)
        for count in task.each_case(queries.count, possible_counts):
            _score(task, queries, count)
        with task.loop(0, queries.count) as query:
            divisors[query] = _softmax(task, queries, query, capped, sinks)
        for count in task.each_case(queries.count, possible_counts):
            _weighted_sum(task, queries, count, divisors)
