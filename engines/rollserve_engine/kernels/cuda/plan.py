"""A step as the kernels read it: one array of integers, which reaches the GPU in one copy.

It holds each row's slot in the cache, the tiles of the one-token spans, the tiles of the longer spans, and the block
tables. A tile is (first row, tokens, first position, where its block table begins, and the end of its span if
that is bidirectional).
"""

from array import array
from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

from ..interface import BLOCK_SIZE, Span

TILE_TOKENS = 64
TILE_FIELDS = 5
NO_SLOT = -1
# The batch sizes to capture as CUDA graphs. In a larger step, the arithmetic hides the launches.
ROWS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 160, 192, 256, 320, 384, 448, 512)
MIN_PREFILL_ROWS = 16
MAX_PREFILLS = 16


class Extent(NamedTuple):
    """The size of a step, which alone decides the grids of its kernels."""

    rows: int
    decodes: int  # spans of one token
    tiles: int  # of the longer spans

    @classmethod
    def of(cls, spans: Sequence[Span]) -> Self:
        longer = [span.length for span in spans if span.length > 1]
        decodes = len(spans) - len(longer)
        return cls(decodes + sum(longer), decodes, sum(-(-length // TILE_TOKENS) for length in longer))

    def holds(self, other: Self) -> bool:
        return self.rows >= other.rows and self.decodes >= other.decodes and self.tiles >= other.tiles

    @property
    def decodes_at(self) -> int:
        return self.rows

    @property
    def tiles_at(self) -> int:
        return self.decodes_at + self.decodes * TILE_FIELDS

    @property
    def tables_at(self) -> int:
        return self.tiles_at + self.tiles * TILE_FIELDS


def padded_extents(max_rows: int, max_sequences: int) -> list[Extent]:
    """The sizes to record, cheapest first: steps that only decode, then steps with prompts in them."""

    def up_to(limit: int) -> list[int]:
        return sorted({min(rows, limit) for rows in ROWS})

    decoding = [Extent(rows, rows, 0) for rows in up_to(min(max_rows, max_sequences))]
    mixed = [
        Extent(rows, min(rows, max_sequences), rows // TILE_TOKENS + min(max_sequences, MAX_PREFILLS))
        for rows in up_to(max_rows)
        if rows >= MIN_PREFILL_ROWS
    ]
    return decoding + mixed


def lay_out(spans: Sequence[Span], extent: Extent) -> Tensor:
    """What the spans leave of `extent` is padding: rows without a slot, and tiles without tokens."""
    plan = array("i", [NO_SLOT]) * extent.rows + array("i", [0]) * (extent.tables_at - extent.rows)
    row, next_decode, next_tile = 0, extent.decodes_at, extent.tiles_at
    for start, length, blocks, bidirectional in spans:
        table = len(plan)
        plan.extend(blocks)
        for offset, position in enumerate(range(start, start + length)):
            plan[row + offset] = blocks[position // BLOCK_SIZE] * BLOCK_SIZE + position % BLOCK_SIZE
        if length == 1:
            plan[next_decode : next_decode + TILE_FIELDS] = array("i", (row, 1, start, table, 0))
            next_decode += TILE_FIELDS
        else:
            visible = start + length if bidirectional else 0
            for offset in range(0, length, TILE_TOKENS):
                tile = (row + offset, min(TILE_TOKENS, length - offset), start + offset, table, visible)
                plan[next_tile : next_tile + TILE_FIELDS] = array("i", tile)
                next_tile += TILE_FIELDS
        row += length
    return torch.frombuffer(plan, dtype=torch.int32)
