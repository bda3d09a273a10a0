"""A request as the scheduler sees it: ids and counts."""

import hashlib
from array import array
from dataclasses import dataclass, field
from typing import NamedTuple


def _digest(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=16).digest()


@dataclass(eq=False)
class Sequence:
    id: int
    tokens: list[int]  # the prompt, then what was generated
    needs_all_logits: bool = False  # its prompt is being scored, so no cached prefix may stand in for it
    adapter: int = 0  # a LoRA adapter's id; 0 for none
    arrival: int = 0
    computed: int = 0  # how many tokens have their keys and values in the cache
    in_flight: int = 0  # how many more a back end is working on
    blocks: list[int] = field(default_factory=list)
    block_hashes: list[bytes] = field(default_factory=list)
    cache_salt: str = ""
    long_rope: bool = False

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed

    def extend_hashes(self, block_size: int) -> None:
        """Hash each newly full block with all before it. A collision would give one client another's context."""
        hashes = self.block_hashes
        for start in range(len(hashes) * block_size, len(self.tokens) - block_size + 1, block_size):
            content = array("q", self.tokens[start : start + block_size]).tobytes()
            # An adapter changes every key and value, and so do LongRoPE's factors.
            parent = hashes[-1] if hashes else _digest(f"{self.adapter} {self.long_rope} {self.cache_salt!a}".encode())
            hashes.append(_digest(parent + content))


class Chunk(NamedTuple):
    """One sequence's part of a step."""

    id: int
    tokens: list[int]
    start: int  # the position of the first token
    blocks: list[int]  # the sequence's block table
    logit_count: int  # logits are wanted for this many of the last tokens
    adapter: int = 0
    long_rope: bool = False  # The sequence is so long that all of it has LongRoPE's long factors.
