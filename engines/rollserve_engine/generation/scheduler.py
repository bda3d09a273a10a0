"""Decides what each step computes: decodes and chunked prefills, under one token budget.

The oldest sequence always comes first for blocks, it gets tokens in every step, and any sequence fits the cache by
itself. So every sequence ends, whatever arrives after it. Only a much shorter prompt may overtake a long one.
"""

import math
from bisect import insort
from dataclasses import dataclass, field
from itertools import count
from operator import attrgetter

from .block_pool import BlockPool
from .sequence import Chunk, Sequence

by_arrival = attrgetter("arrival")

OVERTAKE_RATIO = 4  # how many times fewer tokens a prompt must have left than the long one that it overtakes
MAX_SCORED_CHUNK = 256  # Each token of a scored prompt costs a row of logits, and its alternatives in the step's frame.


@dataclass
class SchedulerOutput:
    prefill_budget: int
    keep_short: bool  # some sequence is generating, or is overtaking a long prompt
    chunks: list[Chunk] = field(default_factory=list)
    admitted: list[int] = field(default_factory=list)
    preempted: list[int] = field(default_factory=list)
    deferred: list[int] = field(default_factory=list)  # running, but the prompts before them took the whole budget
    prefix_hit_tokens: int = 0


class Scheduler:
    def __init__(
        self,
        blocks: int,
        block_size: int,
        max_running: int,
        prefill_tokens: int,
        share_prefixes: bool,
        long_prefill_chunk: int | None = None,
        idle_blocks: int | None = None,
        short_rope_length: int | None = None,
    ) -> None:
        self.pool = BlockPool(blocks, idle_blocks)
        self.block_size = block_size
        self.max_running = max_running
        self.prefill_tokens = prefill_tokens
        self.share_prefixes = share_prefixes
        self.long_prefill_chunk = long_prefill_chunk or prefill_tokens
        self.short_rope_length = short_rope_length
        self.waiting: list[Sequence] = []
        self.running: list[Sequence] = []
        self._arrivals = count()

    def add(self, sequence: Sequence) -> None:
        sequence.arrival = next(self._arrivals)
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Not for a sequence in flight: the back end may still be writing to its blocks."""
        (self.running if sequence.blocks else self.waiting).remove(sequence)
        self.pool.release(sequence.blocks)
        sequence.blocks, sequence.computed = [], 0

    def schedule(self) -> SchedulerOutput:
        output = SchedulerOutput(self.prefill_tokens, any(sequence.pending == 1 for sequence in self.running))
        prefills, has_room = [], True
        for sequence in list(self.running):
            if sequence.in_flight or not sequence.blocks:
                continue
            if self._outgrew_short_rope(sequence):
                self._preempt(sequence, output)
                continue
            if not (has_room := self._make_room(sequence, output)):
                break
            if sequence.pending > 1:
                prefills.append(sequence)
            else:
                self._add_chunk(sequence, output)
        may_admit = has_room and not output.preempted
        if prefills and prefills[0].pending > self.prefill_tokens:
            self._overtake(prefills, self.waiting.copy() if may_admit else [], output)
        for sequence in prefills:
            if not sequence.in_flight:
                self._add_chunk(sequence, output)
        while may_admit and self.waiting and output.prefill_budget and self._admit(self.waiting[0], output):
            pass
        return output

    def _overtake(self, prefills: list[Sequence], waiting: list[Sequence], output: SchedulerOutput) -> None:
        """Give the budget first to prompts that are much shorter than the oldest, for which a part is held back."""
        max_pending, chunks = prefills[0].pending // OVERTAKE_RATIO, len(output.chunks)
        reserved = max(1, min(self.long_prefill_chunk, self.prefill_tokens // 2))
        output.prefill_budget -= reserved
        for sequence in prefills[1:]:
            if output.prefill_budget and sequence.pending <= max_pending:
                self._add_chunk(sequence, output)
        for sequence in waiting:
            if output.prefill_budget:
                self._admit(sequence, output, max_pending)
        output.prefill_budget += reserved
        output.keep_short |= len(output.chunks) > chunks

    def complete(self, sequence: Sequence, *, succeeded: bool = True) -> None:
        """The back end has answered for the sequence's chunk."""
        done, sequence.in_flight = sequence.in_flight, 0
        if not succeeded:
            return
        newly_full = range(sequence.computed // self.block_size, (sequence.computed + done) // self.block_size)
        sequence.computed += done
        if self.share_prefixes and newly_full:
            sequence.extend_hashes(self.block_size)
            for index in newly_full:
                self.pool.cache(sequence.blocks[index], sequence.block_hashes[index])

    def append_draft(self, sequence: Sequence, chunk: Chunk, draft: list[int]) -> Chunk:
        """The chunk, followed by draft tokens. They preempt nobody, so the draft is cut to the available blocks."""
        if self.short_rope_length and not sequence.long_rope:
            draft = draft[: self.short_rope_length - len(sequence.tokens)]
        while len(sequence.blocks) * self.block_size < len(sequence.tokens) + len(draft) and self.pool.available:
            sequence.blocks.append(self.pool.allocate())
        tokens = chunk.tokens + draft[: len(sequence.blocks) * self.block_size - len(sequence.tokens)]
        return chunk._replace(tokens=tokens, logit_count=len(tokens))

    def accept_draft_token(self, sequence: Sequence) -> None:
        """The sequence's newest token is the one that was drafted, and so is in the cache already."""
        sequence.in_flight = 1
        self.complete(sequence)

    def _add_chunk(self, sequence: Sequence, output: SchedulerOutput) -> None:
        length = sequence.pending
        if length > 1:  # A decode is outside the budget, so that no prompt can stall a stream.
            # A long prompt in full steps would slow the running streams many times over, and for long.
            is_long = output.keep_short and len(sequence.tokens) > self.prefill_tokens
            length = min(length, output.prefill_budget, self.long_prefill_chunk if is_long else length)
            if sequence.needs_all_logits:
                length = min(length, MAX_SCORED_CHUNK)
            output.prefill_budget -= length
        if length:
            start, sequence.in_flight = sequence.computed, length
            logit_count = length if sequence.needs_all_logits else int(length == sequence.pending)
            tokens = sequence.tokens[start : start + length]
            chunk = Chunk(
                sequence.id, tokens, start, sequence.blocks, logit_count, sequence.adapter, sequence.long_rope
            )
            output.chunks.append(chunk)
        else:
            output.deferred.append(sequence.id)

    def _blocks_needed(self, sequence: Sequence) -> int:
        return -(-len(sequence.tokens) // self.block_size)

    def _make_room(self, sequence: Sequence, output: SchedulerOutput) -> bool:
        """Give a running sequence a block for its newest token, preempting younger ones, or at last itself."""
        while len(sequence.blocks) < self._blocks_needed(sequence):
            if self.pool.available:
                sequence.blocks.append(self.pool.allocate())
                continue
            victim = next(other for other in reversed(self.running) if not other.in_flight)
            if victim is sequence and sequence is not self.running[-1]:
                return False  # The younger ones are in flight; the first to come back is preempted.
            self._preempt(victim, output)
            if victim is sequence:
                return False
        return True

    def _preempt(self, sequence: Sequence, output: SchedulerOutput) -> None:
        self.remove(sequence)
        insort(self.waiting, sequence, key=by_arrival)
        output.preempted.append(sequence.id)

    def _outgrew_short_rope(self, sequence: Sequence) -> bool:
        return not sequence.long_rope and len(sequence.tokens) > (self.short_rope_length or math.inf)

    def _admit(self, sequence: Sequence, output: SchedulerOutput, max_pending: float = math.inf) -> bool:
        """Start a waiting sequence, if it fits and has no more than `max_pending` tokens beyond the prefix cache."""
        if len(self.running) >= self.max_running:
            return False
        if self._outgrew_short_rope(sequence):
            sequence.long_rope, sequence.block_hashes = True, []
        shared: list[int] = []
        if self.share_prefixes and not sequence.needs_all_logits:
            sequence.extend_hashes(self.block_size)
            # The last token is always computed, for its logits.
            hashes = sequence.block_hashes[: (len(sequence.tokens) - 1) // self.block_size]
            shared = self.pool.find_prefix(hashes)
            if len(shared) < len(hashes) and self._being_computed(len(shared), hashes[len(shared)]):
                return False
        if len(sequence.tokens) - len(shared) * self.block_size > max_pending:
            return False
        new_blocks = self._blocks_needed(sequence) - len(shared)
        if new_blocks + sum(block not in self.pool.ref_counts for block in shared) > self.pool.available:
            return False
        for block in shared:
            self.pool.share(block)
        sequence.blocks = shared + [self.pool.allocate() for _ in range(new_blocks)]
        sequence.computed = len(shared) * self.block_size
        self.waiting.remove(sequence)
        insort(self.running, sequence, key=by_arrival)
        output.admitted.append(sequence.id)
        output.prefix_hit_tokens += sequence.computed
        self._add_chunk(sequence, output)
        return True

    def _being_computed(self, index: int, content_hash: bytes) -> bool:
        """Waiting a step for a neighbour's block is cheaper than computing it twice."""
        return any(
            other.computed // self.block_size <= index < len(other.block_hashes)
            and other.block_hashes[index] == content_hash
            for other in self.running
        )
