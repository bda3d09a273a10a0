"""A request as the scheduler sees it: ids and counts."""

import hashlib
from array import array
from collections import abc
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..protocol.generate import PromptImage

EMPTY_STATE = -1  # in place of a slot: the recurrent state before the first token


def _digest(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=16).digest()


class BlockRead(NamedTuple):
    kind: int  # which of the scheduler's caches
    block: int
    content_hash: bytes


@dataclass(eq=False)
class SequenceImage:
    source: PromptImage
    bidirectional: bool = False  # Its tokens attend to one another, so no chunk may end among them.
    features: Any = None  # what the vision tower made of it, once that has run

    @property
    def start(self) -> int:
        return self.source.positions[0]

    @property
    def end(self) -> int:
        return self.source.positions[-1] + 1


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
    common_blocks: int = 0  # how many of its first blocks an earlier sequence had too
    images: list[SequenceImage] = field(default_factory=list)
    reads: list[BlockRead] = field(default_factory=list)  # It is in flight while these come from disk.
    client: int = 0
    priority: int = 0  # lower is sooner
    heavy: bool = False  # Its client holds far more sequences than another.
    yields: bool = False  # It is heavy, and not its client's oldest.
    last_turn: int = 0  # while it is heavy: when it last decoded
    cached_tokens: int | None = None  # how many of its first tokens no admission has had to compute

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed

    def count_hit(self) -> None:
        """At an admission. After a preemption the cache may hold its own work, which is no saving."""
        self.cached_tokens = self.computed if self.cached_tokens is None else min(self.cached_tokens, self.computed)

    def fit_to_images(self, length: int) -> int:
        """The length that its next chunk must have instead of this one."""
        for image in self.images:
            before, end = max(0, image.start - self.computed), image.end - self.computed
            if before < length and end > 0:
                if image.features is None:
                    return before
                if image.bidirectional and length < end:
                    return before or end
        return length

    def extend_hashes(self, block_size: int) -> None:
        """Hash each newly full block with all before it. A collision would give one client another's context."""
        hashes = self.block_hashes
        for start in range(len(hashes) * block_size, len(self.tokens) - block_size + 1, block_size):
            content = array("q", self.tokens[start : start + block_size]).tobytes()
            for image in self.images:  # Its tokens are the same for every image.
                if image.start < start + block_size and start < image.end:
                    content += image.source.digest
            # An adapter changes every key and value, and so do LongRoPE's factors.
            parent = hashes[-1] if hashes else _digest(f"{self.adapter} {self.long_rope} {self.cache_salt!a}".encode())
            hashes.append(_digest(parent + content))


class StateUpdate(NamedTuple):
    """So many tokens take the recurrent state from one slot, and leave it in another or in the same."""

    length: int
    source: int
    target: int


class Chunk(NamedTuple):
    """One sequence's part of a step."""

    id: int
    tokens: list[int]
    start: int  # the position of the first token
    blocks: list[int]  # the sequence's block table
    logit_count: int  # logits are wanted for this many of the last tokens
    adapter: int = 0
    long_rope: bool = False  # The sequence is so long that all of it has LongRoPE's long factors.
    images: abc.Sequence[SequenceImage] = ()  # all of the sequence's
    # The block table of the layers with a sliding window, if it is not `blocks`. It lacks the first blocks.
    window_blocks: abc.Sequence[int] = ()
    dropped_blocks: int = 0
    state_updates: abc.Sequence[StateUpdate] = ()  # They cover the tokens. With none, the state is in slot `id`.
