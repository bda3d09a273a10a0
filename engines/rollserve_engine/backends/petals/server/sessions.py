"""The inference sessions of one server, each with its share of the cache. For use on one event loop."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from ....generation.sequence import Chunk
from ....kernels.interface import BLOCK_SIZE
from ....runners.cache import CacheSize
from ..model.blocks import BlockRunner
from .batcher import Batcher

CHUNK_TOKENS = 256
STATE_SLOTS = 64  # the most sequences at once, where blocks have recurrent state
ATTENTION, STATES = 0, -1  # the kinds of `RunnerCache.tensors`


class Refused(Exception):
    """A client's mistake, or a lack of room. Clients know some of these by their words, which are Petals'."""


class Sessions:
    def __init__(self, runner: BlockRunner, cache_tokens: int, max_length: int) -> None:
        blocks = -(-cache_tokens // BLOCK_SIZE)
        self.runner, self.max_length = runner, max_length
        self.rewinds = not runner.cache_layout.states
        slots = blocks if self.rewinds else STATE_SLOTS  # Without such state, a slot is only a number.
        runner.allocate(CacheSize(blocks, state_slots=slots))
        # What was freed last is taken first, so that no more memory is touched than is needed.
        self._free_blocks, self._free_slots = list(range(blocks))[::-1], list(range(slots))[::-1]
        self.batcher = Batcher(runner)

    @property
    def free_tokens(self) -> int:
        return len(self._free_blocks) * BLOCK_SIZE

    @contextmanager
    def open(self, blocks: range, length: object, rows: int = 1) -> Iterator["Session"]:
        """Reserves the cache for `length` tokens of each of `rows` sequences."""
        if not isinstance(length, int) or not 0 <= length <= self.max_length:
            raise Refused(f"Cannot allocate KV cache for {length} tokens, max = {self.max_length}")
        each = -(-length // BLOCK_SIZE)
        if rows * each > len(self._free_blocks) or rows > len(self._free_slots):
            raise Refused(f"Could not allocate {rows} x {length} tokens of cache: {self.free_tokens} are free")
        tables = {self._free_slots.pop(): [self._free_blocks.pop() for _ in range(each)] for _ in range(rows)}
        try:
            yield Session(self, blocks, length, tables)
        finally:
            for slot, table in tables.items():
                self._free_slots.append(slot)
                self._free_blocks += reversed(table)


class Session:
    """Its sequences have one length. Ours has one, and Petals' own client opens one for a whole batch."""

    def __init__(self, server: Sessions, blocks: range, length: int, tables: dict[int, list[int]]) -> None:
        self._server, self._blocks, self._length, self._tables = server, blocks, length, tables
        self._position = 0

    def rewind(self, position: object) -> None:
        """The next step overwrites the cache from there on."""
        if not isinstance(position, int) or not 0 <= position <= self._position:
            raise Refused(f"cannot go back to position {position} of a session that has {self._position} tokens")
        if position < self._position and not self._server.rewinds:
            raise Refused("blocks with recurrent state cannot go back")
        self._position = position

    def reorder(self, sources: list[int]) -> None:
        """For beam search: each sequence goes on from that of this index."""
        rows, cache = list(self._tables.items()), self._server.runner.cache
        if len(sources) != len(rows) or not all(0 <= source < len(rows) for source in sources):
            raise Refused(f"hypo_ids must be {len(rows)} indices of the session's sequences")

        def tensors(row: int) -> list[Tensor]:
            slot, table = rows[row]
            used = table[: -(-self._position // BLOCK_SIZE)]
            states = cache.tensors(STATES, slot) if cache.states else []
            return [*states, *(tensor for block in used for tensor in cache.tensors(ATTENTION, block))]

        moved = {row: [one.clone() for one in tensors(source)] for row, source in enumerate(sources) if row != source}
        for row, copies in moved.items():
            for tensor, copy in zip(tensors(row), copies, strict=True):
                tensor.copy_(copy)

    async def step(self, states: Tensor, long_rope: bool = False) -> Tensor:
        """The states are [sequences, tokens, width]."""
        rows, width = len(self._tables), self._server.runner.width
        if states.dim() != 3 or (states.shape[0], states.shape[2]) != (rows, width) or not states.is_floating_point():
            raise Refused(f"expected floats of the shape [{rows}, tokens, {width}], and got {list(states.shape)}")
        if self._position + states.shape[1] > self._length:
            raise Refused(f"Maximum length exceeded: {self._position} + {states.shape[1]} tokens, of {self._length}")
        if not states.numel():
            return states
        parts = [await self._compute(part, long_rope) for part in states.split(CHUNK_TOKENS, dim=1)]
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)

    async def _compute(self, states: Tensor, long_rope: bool) -> Tensor:
        tokens, start, submit = [0] * states.shape[1], self._position, self._server.batcher.submit
        self._position += len(tokens)
        results = [
            submit(self._blocks, Chunk(slot, tokens, start, table, 0, long_rope=long_rope), own)
            for (slot, table), own in zip(self._tables.items(), states, strict=True)
        ]
        if len(results) > 1:  # If one fails, the others must be out of the cache before it is freed.
            await asyncio.wait(results)
        return torch.stack([await result for result in results])
