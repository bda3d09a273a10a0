"""Where the cache keeps a token.

For each block, layer and head it holds the keys as [width][token] and then the values as [token][width]. A block's
scores are therefore one vector, and both products keep their sums in registers with no horizontal additions. In an
8-bit cache each token's key and value have a scale, which follow the block's keys and its values.
"""

import torch

from ...interface import BLOCK_SIZE, CacheShape
from ..jit.code import F32, I8, I64, Pointer, Value
from ..jit.compiler import KernelBody
from ..jit.maths import STORAGE

# A tile is a few consecutive tokens of one sequence, described by these words. In a bidirectional span, all of its
# tokens see up to the position TILE_VISIBLE.
TILE_ROW, TILE_LENGTH, TILE_POSITION, TILE_TABLE, TILE_VISIBLE, TILE_WORDS = range(6)


class Head:
    """Finds one key head of one tile in the cache."""

    def __init__(self, task: KernelBody, tile_index: Value, shape: CacheShape, dtype: torch.dtype) -> None:
        # Tiles and block tables change every step, so the operation holds only where to find them.
        layout = task.pointer("layout", I64).follow(I64)
        tile = layout + tile_index * TILE_WORDS
        self.row, self.length, self.position = tile[TILE_ROW], tile[TILE_LENGTH], tile[TILE_POSITION]
        self.visible = tile[TILE_VISIBLE] * task.integer("bidirectional")
        self.shape, self.dtype, self.has_scales = shape, dtype, dtype == torch.int8
        self.bytes = BLOCK_SIZE * shape.bytes(dtype) // shape.heads
        self.key_bytes = BLOCK_SIZE * CacheShape.vector_bytes(shape.key_width, dtype)
        self._element = STORAGE[dtype]
        self._table = layout + tile[TILE_TABLE]
        self._base = task.pointer("cache", I8) + task.column * self.bytes
        self._block_stride = task.integer("block_stride")

    def start(self, block: Value) -> Pointer:
        """As bytes. The next head follows this one."""
        return self._base + self._table[block] * self._block_stride

    def keys(self, block: Value) -> Pointer:
        return self.start(block).to(self._element)

    def values(self, block: Value) -> Pointer:
        return (self.start(block) + self.key_bytes).to(self._element)

    def key_scales(self, block: Value) -> Pointer:
        return (self.keys(block) + BLOCK_SIZE * self.shape.key_width).to(F32)

    def value_scales(self, block: Value) -> Pointer:
        return (self.values(block) + BLOCK_SIZE * self.shape.value_width).to(F32)
