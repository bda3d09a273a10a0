"""The blocks of the key-value cache: their reference counts, and the prefix cache that finds them by content."""

from collections import Counter, OrderedDict
from collections.abc import Callable


class BlockPool:
    """Allocates freed blocks first, then ones never used, and then evicts the least recently used idle one.

    A block costs memory only from its first use. So with more than `max_idle` idle blocks, the pool evicts even though
    unused ones remain. When a prompt then misses a block for that reason, the limit grows to what would have kept it.
    """

    def __init__(self, size: int, max_idle: int | None = None) -> None:
        self.size = size
        self.ref_counts: dict[int, int] = {}
        self._max_idle = size if max_idle is None else max_idle
        self._ever_used = self._evictions = 0
        self._free: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()  # cached, and used by no sequence
        self._by_hash: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}
        # By hash. `_evictions` minus the value is the `max_idle` that would have kept the block until now.
        self._evicted: OrderedDict[bytes, int] = OrderedDict()
        self.evictions_of: Counter[int] = Counter()  # by block
        self.is_on_disk: Callable[[bytes], bool] = lambda content_hash: False
        self.to_read: list[tuple[int, bytes]] = []  # blocks that `take` has allocated for hashes on disk

    @property
    def available(self) -> int:
        return self.size - len(self.ref_counts)

    def allocate(self) -> int:
        if self._free:
            block = self._free.pop()
        elif self._ever_used < self.size and len(self._idle) <= self._max_idle:
            block = self._ever_used
            self._ever_used += 1
        else:
            block = self._evict()
        self.ref_counts[block] = 1
        return block

    def _evict(self) -> int:
        mark = self._evictions - len(self._idle)
        block, _ = self._idle.popitem(last=False)
        content_hash = self._uncache(block)
        self._evictions += 1
        if self._ever_used < self.size:
            self._evicted[content_hash] = mark
            if len(self._evicted) > self.size:
                self._evicted.popitem(last=False)
        return block

    def _uncache(self, block: int) -> bytes:
        del self._by_hash[content_hash := self._hash_of.pop(block)]
        self.evictions_of[block] += 1
        return content_hash

    def __contains__(self, content_hash: bytes) -> bool:
        return content_hash in self._by_hash or self.is_on_disk(content_hash)

    def block_of(self, content_hash: bytes) -> int | None:
        return self._by_hash.get(content_hash)

    def can_take(self, hashes: list[bytes], new_blocks: int) -> bool:
        """Whether there is room to use these cached blocks, and so many more."""
        return sum(block not in self.ref_counts for block in map(self.block_of, hashes)) + new_blocks <= self.available

    def take(self, hashes: list[bytes]) -> list[int]:
        """Share the cached blocks that have these hashes."""
        blocks = {content_hash: self._by_hash[content_hash] for content_hash in self._by_hash.keys() & hashes}
        for block in blocks.values():
            self._idle.pop(block, None)
            self.ref_counts[block] = self.ref_counts.get(block, 0) + 1
        for content_hash in hashes:
            if content_hash not in blocks:
                blocks[content_hash] = self.allocate()
                self.to_read.append((blocks[content_hash], content_hash))
        return [blocks[content_hash] for content_hash in hashes]

    def release(self, blocks: list[int]) -> None:
        # Last first, so that a prefix is evicted from its end and what remains of it stays usable.
        for block in reversed(blocks):
            self.ref_counts[block] -= 1
            if self.ref_counts[block]:
                continue
            del self.ref_counts[block]
            if block in self._hash_of:
                self._idle[block] = None
            else:
                self._free.append(block)

    def cache(self, block: int, content_hash: bytes) -> None:
        """Offer a full, computed block to other sequences."""
        if content_hash not in self._by_hash:
            self._by_hash[content_hash], self._hash_of[block] = block, content_hash

    def forget(self, block: int) -> None:
        """Take a block that is in use out of the prefix cache, unless another sequence has found it there."""
        if self.ref_counts[block] == 1 and block in self._hash_of:
            self._uncache(block)

    def cached_prefix(self, hashes: list[bytes]) -> int:
        """How many of the first hashes are cached."""
        hit = next((index for index, content_hash in enumerate(hashes) if content_hash not in self), len(hashes))
        self.note_misses(hashes[hit:], len(hashes))
        return hit

    def note_misses(self, hashes: list[bytes], needed: int) -> None:
        """Raise `max_idle` to what would have kept the last `needed` of these that were evicted."""
        for missed in [content_hash for content_hash in hashes if content_hash in self._evicted][-needed:]:
            self._max_idle = max(self._max_idle, self._evictions - self._evicted.pop(missed))
