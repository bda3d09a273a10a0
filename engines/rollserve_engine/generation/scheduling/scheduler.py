"""Decides what each step computes: decodes and chunked prefills, under one token budget.

Sequences rank by priority, then by whether they yield to a lighter client, then by arrival. The oldest of the best
priority always comes first for blocks, it gets tokens in every step or in its turn, and any sequence fits the cache by
itself. So every sequence ends, unless better priorities never stop coming. A much shorter prompt may overtake a long
one.
"""

import math
from bisect import insort
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import count
from operator import attrgetter

from ..sequence import BlockRead, Chunk, Sequence
from .block_pool import BlockPool
from .cache_manager import CacheManager
from .fairness import by_rank, mark_heavy, standing
from .full_attention import FullAttentionManager

OVERTAKE_RATIO = 4  # how many times fewer tokens a prompt must have left than the long one that it overtakes
MAX_SCORED_CHUNK = 256  # Each token of a scored prompt costs a row of logits, and its alternatives in the step's frame.


@dataclass
class SchedulerOutput:
    prefill_budget: int
    keep_short: bool  # some sequence is generating, or is overtaking a long prompt
    chunks: list[Chunk] = field(default_factory=list)
    admitted: list[int] = field(default_factory=list)
    preempted: list[int] = field(default_factory=list)
    deferred: list[int] = field(default_factory=list)  # running, but waiting for the budget, a turn or an image
    reading: list[Sequence] = field(default_factory=list)  # admitted, once their `reads` are done
    prefix_hit_tokens: int = 0
    heavy_budget: int = 0  # the part of `prefill_budget` that throttled prompts may have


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
        other_caches: Iterable[CacheManager] = (),
        heavy_rows: int | None = None,
    ) -> None:
        self.pool = BlockPool(blocks, idle_blocks)
        self.caches = [FullAttentionManager(self.pool, block_size), *other_caches]
        self.block_size = block_size
        self.max_running = max_running
        self.prefill_tokens = prefill_tokens
        self.share_prefixes = share_prefixes
        self.long_prefill_chunk = long_prefill_chunk or prefill_tokens
        self.short_rope_length = short_rope_length
        self.waiting: list[Sequence] = []
        self.running: list[Sequence] = []
        self.heavy_rows = heavy_rows
        self._arrivals, self._turns = count(), count(1)
        self._is_ranked = True
        self._has_ranks = self._throttles = False

    def add(self, sequence: Sequence) -> None:
        sequence.arrival = next(self._arrivals)
        self.waiting.append(sequence)
        self._is_ranked = False

    def remove(self, sequence: Sequence) -> None:
        """Not for a sequence in flight: the back end may still be writing to its blocks."""
        self._is_ranked = False
        if not sequence.blocks:
            self.waiting.remove(sequence)
            return
        self.running.remove(sequence)
        for cache in self.caches:
            cache.release(sequence)
        sequence.computed = 0

    def schedule(self) -> SchedulerOutput:
        output = SchedulerOutput(self.prefill_tokens, any(sequence.pending == 1 for sequence in self.running))
        if not self._is_ranked:
            self._rank()
        if self._has_ranks:
            self._clear_way(output)
        prefills, turns, has_room, cleared = [], [], True, len(output.preempted)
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
            elif self._throttles and sequence.heavy:
                turns.append(sequence)
            else:
                self._add_chunk(sequence, output)
        # A heavy client's prompts may have half of its rows, and what its decodes leave.
        rows = self.heavy_rows or 0
        output.heavy_budget = for_prompts = max(1, rows // 2, rows - len(turns))
        self._add_prefills(prefills, output, may_admit=has_room and len(output.preempted) == cleared)
        if turns:
            self._take_turns(turns, max(1, rows - min(for_prompts, for_prompts - output.heavy_budget)), output)
        return output

    def _rank(self) -> None:
        """Only after a sequence has come or gone."""
        sequences = self.running + self.waiting
        has_heavy = mark_heavy(sequences)
        self._has_ranks = has_heavy or len({sequence.priority for sequence in sequences}) > 1
        self._throttles, self._is_ranked = has_heavy and bool(self.heavy_rows), True
        self.running.sort(key=by_rank)
        self.waiting.sort(key=by_rank)

    def _clear_way(self, output: SchedulerOutput) -> None:
        """Preempt those of a worse standing, until the first that waits would fit."""
        while self.waiting and self.running:
            first, last = self.waiting[0], self.running[-1]
            if last.in_flight or standing(first) >= standing(last):
                return
            if len(self.running) < self.max_running and ((hit := self._hit(first)) is None or self._fits(first, hit)):
                return
            self._preempt(last, output)

    def _add_prefills(self, prefills: list[Sequence], output: SchedulerOutput, *, may_admit: bool) -> None:
        """A waiting prompt comes before the running ones only if its standing is better."""
        for index, sequence in enumerate(prefills):
            if may_admit and self._has_ranks:
                may_admit = self._admit_in_order(output, before=sequence)
            if not index and sequence.pending > self.prefill_tokens:
                self._overtake(prefills, self.waiting.copy() if may_admit else [], output)
            if not sequence.in_flight:
                self._add_chunk(sequence, output)
        if may_admit:
            self._admit_in_order(output)

    def _admit_in_order(self, output: SchedulerOutput, before: Sequence | None = None) -> bool:
        """False if one had to stay, which those behind it may not pass, unless it waits for a neighbour's prefix."""
        for sequence in list(self.waiting):
            if before and standing(sequence) >= standing(before):
                break
            if self._budget(sequence, output) <= 0 or len(self.running) >= self.max_running:
                return False
            if not self._admit(sequence, output) and self._hit(sequence) is not None:
                return False
        return True

    def _budget(self, sequence: Sequence, output: SchedulerOutput) -> int:
        is_throttled = self._throttles and sequence.heavy
        return min(output.prefill_budget, output.heavy_budget) if is_throttled else output.prefill_budget

    def _take_turns(self, decodes: list[Sequence], rows: int, output: SchedulerOutput) -> None:
        decodes.sort(key=attrgetter("last_turn"))
        for sequence in decodes[:rows]:
            sequence.last_turn = next(self._turns)
            self._add_chunk(sequence, output)
        output.deferred += [sequence.id for sequence in decodes[rows:]]

    def _overtake(self, prefills: list[Sequence], waiting: list[Sequence], output: SchedulerOutput) -> None:
        """Give the budget first to prompts that are much shorter than the oldest, for which a part is held back."""
        max_pending, chunks = prefills[0].pending // OVERTAKE_RATIO, len(output.chunks)
        reserved = max(1, min(self.long_prefill_chunk, self.prefill_tokens // 2))
        output.prefill_budget -= reserved

        def may_overtake(sequence: Sequence) -> bool:
            # Throttled prompts have too few rows to hold a part back.
            is_throttled = self._throttles and sequence.heavy
            return output.prefill_budget > 0 and not is_throttled and standing(sequence) <= standing(prefills[0])

        for sequence in prefills[1:]:
            if sequence.pending <= max_pending and may_overtake(sequence):
                self._add_chunk(sequence, output)
        for sequence in waiting:
            if may_overtake(sequence):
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
            for cache in self.caches:
                cache.complete(sequence, newly_full)

    def append_draft(self, sequence: Sequence, chunk: Chunk, draft: list[int]) -> Chunk:
        """The chunk, followed by draft tokens. They preempt nobody, so the draft is cut to the available blocks."""
        if self._throttles and sequence.heavy:
            return chunk
        if self.short_rope_length and not sequence.long_rope:
            draft = draft[: self.short_rope_length - len(sequence.tokens)]
        tokens = chunk.tokens + draft[: self._reserve(sequence, len(draft))]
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
            length = min(length, self._budget(sequence, output), self.long_prefill_chunk if is_long else length)
            if sequence.needs_all_logits:
                length = min(length, MAX_SCORED_CHUNK)
        length = sequence.fit_to_images(length) if length > 0 else 0
        if sequence.pending > 1:
            output.prefill_budget -= length
            output.heavy_budget -= length * sequence.heavy
        if length:
            start, sequence.in_flight = sequence.computed, length
            logit_count = length if sequence.needs_all_logits else int(length == sequence.pending)
            tokens = sequence.tokens[start : start + length]
            own = sequence.adapter, sequence.long_rope, sequence.images
            chunk = Chunk(sequence.id, tokens, start, sequence.blocks, logit_count, *own)
            for cache in self.caches:
                chunk = cache.locate(sequence, chunk)
            output.chunks.append(chunk)
        else:
            output.deferred.append(sequence.id)

    def _reserve(self, sequence: Sequence, more: int = 0) -> int:
        """Make room for its tokens and so many more. Returns how many more have room, which may be below zero."""
        length = len(sequence.tokens)
        return min(cache.reserve(sequence, length + more) for cache in self.caches) - length

    def _make_room(self, sequence: Sequence, output: SchedulerOutput) -> bool:
        """Give a running sequence a block for its newest token, preempting those of a later rank, or at last itself."""
        while self._reserve(sequence) < 0:
            victim = next(other for other in reversed(self.running) if not other.in_flight)
            if victim is sequence and sequence is not self.running[-1]:
                return False  # The later ones are in flight; the first to come back is preempted.
            self._preempt(victim, output)
            if victim is sequence:
                return False
        return True

    def requeue(self, sequence: Sequence) -> None:
        self.remove(sequence)
        insort(self.waiting, sequence, key=by_rank)

    def _preempt(self, sequence: Sequence, output: SchedulerOutput) -> None:
        self.requeue(sequence)
        output.preempted.append(sequence.id)

    def _outgrew_short_rope(self, sequence: Sequence) -> bool:
        return not sequence.long_rope and len(sequence.tokens) > (self.short_rope_length or math.inf)

    def _hit(self, sequence: Sequence) -> int | None:
        if self._outgrew_short_rope(sequence):
            sequence.long_rope, sequence.block_hashes = True, []
        return self._find_hit(sequence) if self.share_prefixes and not sequence.needs_all_logits else 0

    def _fits(self, sequence: Sequence, hit: int) -> bool:
        return all(cache.can_admit(sequence, hit) for cache in self.caches)

    def _admit(self, sequence: Sequence, output: SchedulerOutput, max_pending: float = math.inf) -> bool:
        """Start a waiting sequence, if it fits and has no more than `max_pending` tokens beyond the prefix cache."""
        if len(self.running) >= self.max_running:
            return False
        hit = self._hit(sequence)
        if hit is None or len(sequence.tokens) - hit * self.block_size > max_pending:
            return False
        if not self._fits(sequence, hit):
            return False
        sequence.computed = hit * self.block_size
        for cache in self.caches:
            cache.admit(sequence, hit)
        self.waiting.remove(sequence)
        insort(self.running, sequence, key=by_rank)
        output.admitted.append(sequence.id)
        for kind, cache in enumerate(self.caches):
            sequence.reads += [BlockRead(kind, *read) for read in cache.pool.to_read]
            cache.pool.to_read.clear()
        if sequence.reads:
            sequence.in_flight = sequence.computed
            output.reading.append(sequence)
        else:
            output.prefix_hit_tokens += sequence.computed
            sequence.count_hit()
            self._add_chunk(sequence, output)
        return True

    def complete_reads(self, sequence: Sequence, *, succeeded: bool) -> None:
        """If one failed, it waits to be admitted again, and then computes that block."""
        reads, sequence.reads, sequence.in_flight = sequence.reads, [], 0
        for kind, block, content_hash in reads if succeeded else ():
            self.caches[kind].pool.cache(block, content_hash)
        if succeeded:
            sequence.count_hit()
        else:
            self.requeue(sequence)

    def _find_hit(self, sequence: Sequence) -> int | None:
        """How many blocks the prefix cache stands in for. None if a neighbour is about to add to them."""
        sequence.extend_hashes(self.block_size)
        # The last token is always computed, for its logits.
        hashes = sequence.block_hashes[: (len(sequence.tokens) - 1) // self.block_size]
        if any(other.reads and other.block_hashes[:1] == hashes[:1] for other in self.running):
            return None
        hit = sequence.common_blocks = common = self.pool.cached_prefix(hashes)
        while not all(cache.can_resume(sequence, hit) for cache in self.caches):
            hit -= 1
        awaited = range(max(hit, common - 1), min(common + 1, len(hashes)))
        return None if any(self._being_computed(index, hashes[index]) for index in awaited) else hit

    def _being_computed(self, index: int, content_hash: bytes) -> bool:
        """Waiting a step for a neighbour's block is cheaper than computing it twice."""
        return any(
            other.computed // self.block_size <= index < len(other.block_hashes)
            and other.block_hashes[index] == content_hash
            for other in self.running
        )
