"""The paged cache on the CPU: its memory, and each step's description for the attention kernels."""

from array import array
from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from ..interface import BLOCK_SIZE, AttentionRule, CacheShape, PagedCache, Rows, Span
from . import attention
from .jit.compiler import Grid, NativeOp, kernel
from .jit.target import Target
from .memory import reserve

TILE_TOKENS = 8
NO_WINDOW = 1 << 30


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
        self._scores = torch.empty(threads * attention.QUERIES_AT_ONCE, (blocks + attention.MAX_VECTORS) * BLOCK_SIZE)
        self._tile_count = Rows(0)
        self._layout = array("q")
        self._layout_address = torch.zeros(1, dtype=torch.int64)

    def begin_step(self, spans: Sequence[Span]) -> None:
        self._tile_count.value = sum(-(-span.length // TILE_TOKENS) for span in spans)
        tiles, tables = array("q"), array("q")
        row = 0
        for start, length, blocks in spans:
            table = self._tile_count.value * attention.TILE_WORDS + len(tables)
            tables.extend(blocks)
            for offset in range(0, length, TILE_TOKENS):
                tiles.extend((row + offset, min(TILE_TOKENS, length - offset), start + offset, table))
            row += length
        self._layout = tiles + tables
        self._layout_address.fill_(self._layout.buffer_info()[0])

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, out: Tensor, rule: AttentionRule) -> list[NativeOp]:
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
            kernel(attention.store, self._target, shape, cache.dtype).bind(grid, **arguments),
            kernel(attention.attend, self._target, shape, cache.dtype, *features).bind(grid, **arguments),
        ]
