"""Who holds which block of the key-value cache, and which blocks can be found again by their content."""

import hashlib
from array import array
from collections import OrderedDict


def extend_hashes(hashes: list[bytes], tokens: list[int], block_size: int, adapter: int = 0) -> None:
    """Hash each newly full block with all that precedes it. A collision would give one client another's context.

    An adapter changes every key and value, so its id comes before the first block.
    """
    for start in range(len(hashes) * block_size, len(tokens) - block_size + 1, block_size):
        content = array("q", tokens[start : start + block_size]).tobytes()
        before = hashes[-1] if hashes else adapter.to_bytes(8, "big")
        hashes.append(hashlib.blake2b(before + content, digest_size=16).digest())


class BlockPool:
    """Hands out blank blocks first, then ones never used, then the cached one that has lain longest.

    Memory is touched only when a block is first used. With `worth_keeping`, none is touched for the sake of more idle
    blocks than that. The number grows when a prompt asks for blocks that it cost, so that next time they are there.
    """

    def __init__(self, size: int, worth_keeping: int | None = None) -> None:
        self.size = size
        self.holders: dict[int, int] = {}
        self._worth_keeping = size if worth_keeping is None else worth_keeping
        self._touched = self._evictions = 0
        self._blank: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()  # cached, and held by nobody
        self._by_hash: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}
        self._evicted: OrderedDict[bytes, int] = OrderedDict()  # each with the evictions less the idle blocks, then

    @property
    def available(self) -> int:
        return self.size - len(self.holders)

    def allocate(self) -> int:
        if self._blank:
            block = self._blank.pop()
        elif self._touched < self.size and len(self._idle) <= self._worth_keeping:
            block = self._touched
            self._touched += 1
        else:
            block = self._evict()
        self.holders[block] = 1
        return block

    def _evict(self) -> int:
        mark = self._evictions - len(self._idle)
        block, _ = self._idle.popitem(last=False)
        content_hash = self._hash_of.pop(block)
        del self._by_hash[content_hash]
        self._evictions += 1
        if self._touched < self.size:
            self._evicted[content_hash] = mark
            if len(self._evicted) > self.size:
                self._evicted.popitem(last=False)
        return block

    def share(self, block: int) -> None:
        self._idle.pop(block, None)
        self.holders[block] = self.holders.get(block, 0) + 1

    def release(self, blocks: list[int]) -> None:
        # Last first, so that a prefix is evicted from its end and what remains of it stays usable.
        for block in reversed(blocks):
            self.holders[block] -= 1
            if self.holders[block]:
                continue
            del self.holders[block]
            if block in self._hash_of:
                self._idle[block] = None
            else:
                self._blank.append(block)

    def publish(self, block: int, content_hash: bytes) -> None:
        """Offer a full, computed block to other sequences."""
        if content_hash not in self._by_hash:
            self._by_hash[content_hash], self._hash_of[block] = block, content_hash

    def find_prefix(self, hashes: list[bytes]) -> list[int]:
        found = []
        for content_hash in hashes:
            if content_hash not in self._by_hash:
                break
            found.append(self._by_hash[content_hash])
        for missed in self._evicted.keys() & hashes[len(found) :]:
            self._worth_keeping = max(self._worth_keeping, self._evictions - self._evicted.pop(missed))
        return found
