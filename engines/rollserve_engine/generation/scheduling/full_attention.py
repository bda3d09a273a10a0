"""The blocks of layers that attend to every earlier token. They are `Sequence.blocks`."""

from ..sequence import Sequence
from .cache_manager import CacheManager


class FullAttentionManager(CacheManager):
    def can_resume(self, sequence: Sequence, hit: int) -> bool:
        return True  # The scheduler tries no longer hit than this pool gives.

    def can_admit(self, sequence: Sequence, hit: int) -> bool:
        return self.pool.can_take(sequence.block_hashes[:hit], self.blocks_for(len(sequence.tokens)) - hit)

    def admit(self, sequence: Sequence, hit: int) -> None:
        sequence.blocks = self.pool.take(sequence.block_hashes[:hit])
        self.reserve(sequence, len(sequence.tokens))

    def reserve(self, sequence: Sequence, length: int) -> int:
        while len(sequence.blocks) * self.block_size < length and self.pool.available:
            sequence.blocks.append(self.pool.allocate())
        return min(length, len(sequence.blocks) * self.block_size)

    def complete(self, sequence: Sequence, newly_full: range) -> None:
        for index in newly_full:
            self.pool.cache(sequence.blocks[index], sequence.block_hashes[index])

    def release(self, sequence: Sequence) -> None:
        self.pool.release(sequence.blocks)
        sequence.blocks = []
