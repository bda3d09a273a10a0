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

    Memory is touched only when a block is first used, so this order keeps the process as small as its cache's content.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self.holders: dict[int, int] = {}
        self._touched = 0
        self._blank: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()  # cached, and held by nobody
        self._by_hash: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return self.size - len(self.holders)

    def allocate(self) -> int:
        if self._blank:
            block = self._blank.pop()
        elif self._touched < self.size:
            block = self._touched
            self._touched += 1
        else:
            block, _ = self._idle.popitem(last=False)
            del self._by_hash[self._hash_of.pop(block)]
        self.holders[block] = 1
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
        return found
