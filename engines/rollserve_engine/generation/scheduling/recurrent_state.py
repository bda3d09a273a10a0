"""The state of recurrent layers. A running sequence updates one slot in place, and leaves checkpoints in others.

A state cannot be cut back to an earlier token, so a prefix is reused only up to a checkpoint. Each is as large as the
keys and values of a thousand tokens, so they are saved only where a later prompt is likely to branch off.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from ..sequence import EMPTY_STATE, Chunk, Sequence, StateUpdate
from .block_pool import BlockPool
from .cache_manager import CacheManager

INTERVAL = 32  # blocks between the checkpoints of a long prompt
# A chat template may write the last tokens of a prompt differently once the answer follows them.
UNSETTLED_TOKENS = 8


class Checkpoint(NamedTuple):
    position: int
    slot: int


@dataclass
class SequenceState:
    slot: int
    prompt_length: int
    # It is held, since it may be the only copy of the state, and so that no other stream's checkpoints evict it.
    newest: Checkpoint | None
    in_flight: list[Checkpoint] = field(default_factory=list)


class RecurrentStateManager(CacheManager):
    def __init__(self, pool: BlockPool, block_size: int, saves: bool) -> None:
        super().__init__(pool, block_size)
        self._saves = saves
        self._states: dict[Sequence, SequenceState] = {}

    def _hash_at(self, sequence: Sequence, hit: int) -> list[bytes]:
        return sequence.block_hashes[max(0, hit - 1) : hit]

    def can_resume(self, sequence: Sequence, hit: int) -> bool:
        return not hit or sequence.block_hashes[hit - 1] in self.pool

    def can_admit(self, sequence: Sequence, hit: int) -> bool:
        return self.pool.can_take(self._hash_at(sequence, hit), 1)

    def admit(self, sequence: Sequence, hit: int) -> None:
        self.pool.note_misses(sequence.block_hashes[hit:], 1)
        found = [Checkpoint(hit * self.block_size, slot) for slot in self.pool.take(self._hash_at(sequence, hit))]
        self._states[sequence] = SequenceState(self.pool.allocate(), len(sequence.tokens), found[0] if found else None)

    def reserve(self, sequence: Sequence, length: int) -> int:
        return length

    def _is_worth_saving(self, sequence: Sequence, blocks: int) -> bool:
        prompt_length = self._states[sequence].prompt_length
        return (
            blocks % INTERVAL == 0
            or blocks == sequence.common_blocks  # Two prompts have parted here, so a third may.
            or blocks == (prompt_length - UNSETTLED_TOKENS) // self.block_size
            or blocks * self.block_size > prompt_length  # Any block of the answer may be its last.
        )

    def locate(self, sequence: Sequence, chunk: Chunk) -> Chunk:
        state, position, end = self._states[sequence], chunk.start, chunk.start + len(chunk.tokens)
        source = state.slot if position else EMPTY_STATE
        if state.newest and state.newest.position == position:
            source = state.newest.slot
        for blocks in range(position // self.block_size + 1, end // self.block_size + 1):
            if self._saves and self.pool.available and self._is_worth_saving(sequence, blocks):
                state.in_flight.append(Checkpoint(blocks * self.block_size, self.pool.allocate()))
        updates = []
        for stop, target in (*state.in_flight, (end, state.slot)):
            if stop > position:
                updates.append(StateUpdate(stop - position, source, target))
                position, source = stop, target
        return chunk._replace(state_updates=updates)

    def complete(self, sequence: Sequence, newly_full: range) -> None:
        state = self._states[sequence]
        for checkpoint in state.in_flight:
            self.pool.cache(checkpoint.slot, sequence.block_hashes[checkpoint.position // self.block_size - 1])
            if older := state.newest:
                if older.position > state.prompt_length and older.position % (INTERVAL * self.block_size):
                    self.pool.forget(older.slot)  # The answer has gone on.
                self.pool.release([older.slot])
            state.newest = checkpoint
        state.in_flight = []

    def release(self, sequence: Sequence) -> None:
        state = self._states.pop(sequence)
        self.pool.release([state.slot, *(held.slot for held in (state.newest, *state.in_flight) if held)])
