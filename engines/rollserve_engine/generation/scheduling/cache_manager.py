"""What the scheduler asks of each kind of cache. A model has one for each kind of layer."""

from abc import ABC, abstractmethod

from ..sequence import Chunk, Sequence
from .block_pool import BlockPool


class CacheManager(ABC):
    """A `hit` is a number of blocks at the start of a sequence that the prefix cache stands in for."""

    def __init__(self, pool: BlockPool, block_size: int) -> None:
        self.pool, self.block_size = pool, block_size

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)

    @abstractmethod
    def can_resume(self, sequence: Sequence, hit: int) -> bool:
        """Whether it has all that the tokens after the hit read."""

    @abstractmethod
    def can_admit(self, sequence: Sequence, hit: int) -> bool: ...

    @abstractmethod
    def admit(self, sequence: Sequence, hit: int) -> None: ...

    @abstractmethod
    def reserve(self, sequence: Sequence, length: int) -> int:
        """Make room for a running sequence to reach `length` tokens. Returns less if the pool runs out."""

    def locate(self, sequence: Sequence, chunk: Chunk) -> Chunk:
        """Add where the chunk's tokens go in this cache."""
        return chunk

    @abstractmethod
    def complete(self, sequence: Sequence, newly_full: range) -> None:
        """Its chunk is computed. These blocks may go to the prefix cache."""

    @abstractmethod
    def release(self, sequence: Sequence) -> None: ...
