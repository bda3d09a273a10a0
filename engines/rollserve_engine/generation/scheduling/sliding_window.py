"""The blocks of layers with a sliding window. A sequence holds those of its window and of its next chunk."""

from dataclasses import dataclass

from ..sequence import Chunk, Sequence
from .block_pool import BlockPool
from .cache_manager import CacheManager


def longest_chunk(prefill_tokens: int, bidirectional_tokens: int) -> int:
    """A draft follows a token, and an image may have to be computed whole."""
    return max(prefill_tokens + 1, bidirectional_tokens)


def most_window_blocks(window: int, max_chunk: int, block_size: int) -> int:
    """That one sequence holds. Neither end need lie on a block's edge."""
    return -(-(window + max_chunk) // block_size) + 1


@dataclass
class BlockTable:
    dropped: int  # how many of the sequence's blocks lie before these
    blocks: list[int]


class SlidingWindowManager(CacheManager):
    def __init__(self, pool: BlockPool, block_size: int, window: int, max_chunk: int) -> None:
        super().__init__(pool, block_size)
        self._window, self._max_chunk = window, max_chunk
        self._tables: dict[Sequence, BlockTable] = {}

    def _first_seen_from(self, position: int) -> int:
        return max(0, position - self._window + 1) // self.block_size

    def _hashes_before(self, sequence: Sequence, hit: int) -> list[bytes]:
        return sequence.block_hashes[self._first_seen_from(hit * self.block_size) : hit]

    def can_resume(self, sequence: Sequence, hit: int) -> bool:
        return all(content_hash in self.pool for content_hash in self._hashes_before(sequence, hit))

    def can_admit(self, sequence: Sequence, hit: int) -> bool:
        end = min(len(sequence.tokens), hit * self.block_size + self._max_chunk)
        return self.pool.can_take(self._hashes_before(sequence, hit), self.blocks_for(end) - hit)

    def admit(self, sequence: Sequence, hit: int) -> None:
        self.pool.note_misses(sequence.block_hashes[hit:], self.blocks_for(self._window))
        shared = self.pool.take(self._hashes_before(sequence, hit))
        self._tables[sequence] = BlockTable(hit - len(shared), shared)
        self.reserve(sequence, len(sequence.tokens))

    def reserve(self, sequence: Sequence, length: int) -> int:
        table = self._tables[sequence]
        while table.dropped < self._first_seen_from(sequence.computed):
            self.pool.release([table.blocks.pop(0)])
            table.dropped += 1
        while table.dropped + len(table.blocks) < self.blocks_for(min(length, sequence.computed + self._max_chunk)):
            if not self.pool.available:
                return (table.dropped + len(table.blocks)) * self.block_size
            table.blocks.append(self.pool.allocate())
        return length

    def locate(self, sequence: Sequence, chunk: Chunk) -> Chunk:
        table = self._tables[sequence]
        return chunk._replace(window_blocks=table.blocks, dropped_blocks=table.dropped)

    def complete(self, sequence: Sequence, newly_full: range) -> None:
        table = self._tables[sequence]
        for index in newly_full:
            self.pool.cache(table.blocks[index - table.dropped], sequence.block_hashes[index])

    def release(self, sequence: Sequence) -> None:
        self.pool.release(self._tables.pop(sequence).blocks)
