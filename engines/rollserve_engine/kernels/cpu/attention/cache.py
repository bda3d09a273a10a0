"""The cache's memory, and the binding of its kernels."""

from array import array
from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from ...interface import BLOCK_SIZE, AttentionConfig, CacheShape, PagedCache, Rows, Span
from ..jit.compiler import Grid, NativeOp, kernel
from ..jit.target import Target
from ..memory import reserve
from .attend import MAX_VECTORS, QUERIES_AT_ONCE, attend
from .layout import TILE_WORDS
from .store import store

NO_WINDOW = 1 << 30
PAGE = 4096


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
        self._shapes, self._dtype, self._target = shapes, dtype, target
        # A tile reads its whole context, so longer ones read less. But there must be tasks for every thread.
        heads = min(shape.heads for shape in shapes)
        self._tile_tokens = QUERIES_AT_ONCE * (8 if heads >= 16 else 4 if heads >= 8 else 2)
        # All layers of a block lie together, so the memory in use grows one block at a time.
        *offsets, size = accumulate((shape.bytes(dtype) * BLOCK_SIZE for shape in shapes), initial=0)
        # Blocks that lie an odd number of pages apart do not evict one another from the processor's caches.
        self._block_stride = (-(-size // PAGE) | 1) * PAGE
        self._block_bytes = size
        storage = reserve(blocks * self._block_stride)
        self._layers = [storage[offset:] for offset in offsets]
        # Room for the longest sequence that the cache can hold; only what is used gets touched.
        self._scores = torch.empty(threads * QUERIES_AT_ONCE, (blocks + MAX_VECTORS) * BLOCK_SIZE)
        self._tile_count = Rows(0)
        self._layout = array("q")
        self._layout_address = torch.zeros(1, dtype=torch.int64)

    def begin_step(self, spans: Sequence[Span]) -> None:
        self._tile_count.value = sum(-(-span.length // self._tile_tokens) for span in spans)
        tiles, tables = array("q"), array("q")
        row = 0
        for start, length, blocks, bidirectional in spans:
            table = self._tile_count.value * TILE_WORDS + len(tables)
            tables.extend(blocks)
            visible = start + length - 1 if bidirectional else 0
            for offset in range(0, length, self._tile_tokens):
                tiles.extend((row + offset, min(self._tile_tokens, length - offset), start + offset, table, visible))
            row += length
        self._layout = tiles + tables
        self._layout_address.fill_(self._layout.buffer_info()[0])

    def tensors(self, block: int) -> list[Tensor]:
        return [self._layers[0][block * self._block_stride :][: self._block_bytes]]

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
            "bidirectional": int(rule.bidirectional),
            "softcap": rule.softcap or 0.0,
            "sinks": 0 if rule.sinks is None else rule.sinks.float().contiguous(),
        }
        for name, tensor in (("q", q), ("k", k), ("v", v), ("out", out)):
            arguments[name], arguments[f"{name}_stride"] = dense_heads(tensor), tensor.stride(0)
        grid = Grid(self._tile_count, 1, shape.heads)
        features = (q.shape[1] // shape.heads, bool(rule.softcap), rule.sinks is not None)
        storing = [kernel(store, self._target, shape, self._dtype).bind(grid, **arguments)] if k.shape[1] else []
        return [*storing, kernel(attend, self._target, shape, self._dtype, *features).bind(grid, **arguments)]
