"""Paged attention: the kernels, and the cache that binds them.

For each block, layer and head the cache holds the keys as [width][token] and then the values as [token][width]. A
block's scores are therefore one vector, and both products keep their sums in registers with no horizontal additions.
The query heads that share a key head are handled together, so keys and values are read once for all of them.
"""

import math
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from ..interface import BLOCK_SIZE, AttentionConfig, CacheShape, PagedCache, Rows, Span
from .jit.code import I32, I64, Pointer, Value, Variable
from .jit.compiler import Grid, KernelBody, NativeOp, kernel
from .jit.maths import STORAGE, exp, fits, load_floats, narrow, tanh
from .jit.target import Target
from .memory import CACHE_LINE, reserve

TILE_TOKENS = 8
NO_WINDOW = 1 << 30
QUERIES_AT_ONCE = 6
MAX_VECTORS = 4  # per query, in either product
# A tile is a few consecutive tokens of one sequence, described by these words.
TILE_ROW, TILE_LENGTH, TILE_POSITION, TILE_TABLE, TILE_WORDS = range(5)


class Head:
    """Finds one key head of one tile in the cache."""

    def __init__(self, task: KernelBody, tile_index: Value, shape: CacheShape, dtype: torch.dtype) -> None:
        # Tiles and block tables change every step, so the operation holds only where to find them.
        layout = task.pointer("layout", I64).follow(I64)
        tile = layout + tile_index * TILE_WORDS
        self.row, self.length, self.position = tile[TILE_ROW], tile[TILE_LENGTH], tile[TILE_POSITION]
        self.shape, self.dtype = shape, dtype
        self.size = BLOCK_SIZE * (shape.key_width + shape.value_width)
        self._table = layout + tile[TILE_TABLE]
        self._base = task.pointer("cache", STORAGE[dtype]) + task.column * self.size
        self._block_stride = task.integer("block_stride")

    def keys(self, block: Value) -> Pointer:
        return self._base + self._table[block] * self._block_stride

    def values(self, block: Value) -> Pointer:
        return self.keys(block) + BLOCK_SIZE * self.shape.key_width


def _narrow_or_zero(numbers: Value, cache: Pointer, lost: Variable) -> Value:
    """Marks in `lost` the lanes that became zero because the cache cannot hold them."""
    assert lost.lanes
    lost.set(lost.where(fits(numbers.pad(lost.lanes, 0.0), cache.element), 1.0))
    return narrow(numbers.where(fits(numbers, cache.element), 0.0), cache.element)


def store(task: KernelBody, shape: CacheShape, dtype: torch.dtype) -> None:
    """A token with a number that the cache cannot hold gets a NaN key, so that whatever attends to it fails.

    Its values stay finite, since earlier tokens multiply them by zero, and other requests may share those tokens.
    """
    head, lanes = Head(task, task.start, shape, dtype), task.target.lanes
    with task.loop(0, head.length) as token:
        block, slot = (head.position + token) // BLOCK_SIZE, (head.position + token) % BLOCK_SIZE
        k = task.pointer("k") + ((head.row + token) * task.integer("k_stride") + task.column * shape.key_width)
        v = task.pointer("v") + ((head.row + token) * task.integer("v_stride") + task.column * shape.value_width)
        keys, values = head.keys(block) + slot, head.values(block) + slot * shape.value_width
        lost = Variable(task.floats(0.0, lanes))
        for offset, count in task.each_vector(shape.key_width, lanes):
            narrowed = _narrow_or_zero((k + offset).load(count), keys, lost)
            for lane in range(count):
                keys[(offset + lane) * BLOCK_SIZE] = narrowed.lane(lane)
        for offset, count in task.each_vector(shape.value_width, lanes):
            (values + offset).store(_narrow_or_zero((v + offset).load(count), values, lost))
        with task.when((lost > 0.0).any()):
            keys[0] = narrow(task.floats(math.nan, None), keys.element)


@dataclass
class Queries:
    """Up to QUERIES_AT_ONCE consecutive (token, query head) pairs of a tile, and the blocks that they can see."""

    task: KernelBody
    head: Head
    group: int
    first: Value
    count: Value

    def __post_init__(self) -> None:
        self.last_position = self.position(self.count - 1)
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

    def vectors_per_query(self, count: int) -> int:
        budget = self.task.target.accumulators * self.task.target.lanes // BLOCK_SIZE
        return max(1, min(MAX_VECTORS, budget // count))


def _score(task: KernelBody, queries: Queries, count: int) -> None:
    head, n_blocks = queries.head, queries.vectors_per_query(count)
    q = [queries.locate("q", query, head.shape.key_width) for query in range(count)]
    with task.loop(queries.first_block, queries.end_block, n_blocks) as block:
        # Past the end the last block is scored again, into spare room that nothing reads.
        keys = [head.keys((block + index).at_most(queries.end_block - 1)) for index in range(n_blocks)]
        next_keys = [head.keys((block + n_blocks + index).at_most(queries.end_block - 1)) for index in range(n_blocks)]
        sums = [[Variable(task.floats(0.0, BLOCK_SIZE)) for _ in keys] for _ in q]
        with task.loop(0, head.shape.key_width) as dimension:
            for keys_and_values in next_keys:
                (keys_and_values + dimension * (head.size // head.shape.key_width)).prefetch()
            columns = [load_floats(key + dimension * BLOCK_SIZE, BLOCK_SIZE) for key in keys]
            _accumulate(sums, [row[dimension] for row in q], columns)
        for query, totals in enumerate(sums):
            for index, total in enumerate(totals):
                (queries.scores(query) + (block + index) * BLOCK_SIZE).store(total)


def _prefetch(task: KernelBody, head: Head, first_block: Value, end_block: Value) -> None:
    """Blocks lie scattered, so the processor cannot predict the next one."""
    with task.loop(first_block, end_block) as block:
        keys = head.keys(block)
        with task.loop(0, head.size, CACHE_LINE // head.dtype.itemsize) as offset:
            (keys + offset).prefetch()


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
    with task.loop(first, end, BLOCK_SIZE) as offset:
        values = (scores + offset).load(BLOCK_SIZE) * task.real("scale")
        if capped:
            values = tanh(values / task.real("softcap")) * task.real("softcap")
        distance = (position - offset).convert("trunc", I32) - task.iota(BLOCK_SIZE)
        values = values.where((distance >= 0) & (distance < task.integer("window").convert("trunc", I32)), -math.inf)
        (scores + offset).store(values)
        highest.set(highest.at_least(values))
    best = highest.reduce(Value.at_least)
    total = Variable(task.floats(0.0, BLOCK_SIZE))
    with task.loop(first, end, BLOCK_SIZE) as offset:
        weights = exp((scores + offset).load(BLOCK_SIZE) - best)
        (scores + offset).store(weights)
        total.set(total + weights)
    return total.reduce(Value.__add__) + exp(sink - best) if sinks else total.reduce(Value.__add__)


def _weighted_sum(task: KernelBody, queries: Queries, count: int, divisors: Pointer) -> None:
    head, width = queries.head, queries.head.shape.value_width
    weights = [queries.scores(query) for query in range(count)]
    for start, span in task.each_vector(width, queries.vectors_per_query(count) * BLOCK_SIZE):
        pieces = [(start + offset, min(BLOCK_SIZE, span - offset)) for offset in range(0, span, BLOCK_SIZE)]
        sums = [[Variable(task.floats(0.0, lanes)) for _, lanes in pieces] for _ in weights]
        with task.loop(queries.first_block, queries.end_block) as block:
            values, base = head.values(block), block * BLOCK_SIZE
            # Slots after the last token may hold another request's NaN, which a zero weight does not cancel.
            with task.loop(0, (queries.last_position + 1 - base).at_most(BLOCK_SIZE)) as slot:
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
            _prefetch(task, head, queries.first_block, (queries.first_block + MAX_VECTORS).at_most(queries.end_block))
        for count in task.each_case(queries.count, possible_counts):
            _score(task, queries, count)
        with task.loop(0, queries.count) as query:
            divisors[query] = _softmax(task, queries, query, capped, sinks)
        for count in task.each_case(queries.count, possible_counts):
            _weighted_sum(task, queries, count, divisors)


def dense_heads(tensor: Tensor) -> Tensor:
    """The kernels take any row stride, but a row's heads must lie end to end."""
    _, heads, width = tensor.shape
    if tensor.dtype != torch.float32 or tensor.stride(2) != 1 or (heads > 1 and tensor.stride(1) != width):
        raise ValueError(f"expected float32 heads laid end to end, got {tensor.dtype} with strides {tensor.stride()}")
    return tensor


class CpuCache(PagedCache[NativeOp]):
    def __init__(
        self, shapes: Sequence[CacheShape], blocks: int, dtype: torch.dtype, target: Target, threads: int
    ) -> None:
        self._shapes, self._target = shapes, target
        # All layers of a block lie together, so the memory in use grows one block at a time.
        *offsets, self._block_stride = accumulate((shape.elements * BLOCK_SIZE for shape in shapes), initial=0)
        storage = reserve(blocks * self._block_stride * dtype.itemsize).view(dtype)
        self._layers = [storage[offset:] for offset in offsets]
        # Room for the longest sequence that the cache can hold; only what is used gets touched.
        self._scores = torch.empty(threads * QUERIES_AT_ONCE, (blocks + MAX_VECTORS) * BLOCK_SIZE)
        self._tile_count = Rows(0)
        self._layout = array("q")
        self._layout_address = torch.zeros(1, dtype=torch.int64)

    def begin_step(self, spans: Sequence[Span]) -> None:
        self._tile_count.value = sum(-(-span.length // TILE_TOKENS) for span in spans)
        tiles, tables = array("q"), array("q")
        row = 0
        for start, length, blocks in spans:
            table = self._tile_count.value * TILE_WORDS + len(tables)
            tables.extend(blocks)
            for offset in range(0, length, TILE_TOKENS):
                tiles.extend((row + offset, min(TILE_TOKENS, length - offset), start + offset, table))
            row += length
        self._layout = tiles + tables
        self._layout_address.fill_(self._layout.buffer_info()[0])

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, out: Tensor, rule: AttentionConfig) -> list[NativeOp]:
        shape, cache = self._shapes[layer], self._layers[layer]
        arguments: dict[str, Tensor | float] = {
            "layout": self._layout_address,
            "cache": cache,
            "block_stride": self._block_stride,
            "scores": self._scores,
            "scores_stride": self._scores.stride(0),
            "scale": rule.scale,
            "window": min(rule.window or NO_WINDOW, NO_WINDOW),
            "softcap": rule.softcap or 0.0,
            "sinks": 0 if rule.sinks is None else rule.sinks.float().contiguous(),
        }
        for name, tensor in (("q", q), ("k", k), ("v", v), ("out", out)):
            arguments[name], arguments[f"{name}_stride"] = dense_heads(tensor), tensor.stride(0)
        grid = Grid(self._tile_count, 1, shape.heads)
        features = (q.shape[1] // shape.heads, bool(rule.softcap), rule.sinks is not None)
        return [
            kernel(store, self._target, shape, cache.dtype).bind(grid, **arguments),
            kernel(attend, self._target, shape, cache.dtype, *features).bind(grid, **arguments),
        ]
