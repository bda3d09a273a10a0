"""Appends draft tokens to a step's chunks, and verifies them against the step's logits.

A draft token is accepted only where the sampler picks that very token, so the text is what it would have been.
"""

from array import array
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import accumulate, cycle, islice

from ...protocol.base import Message
from ..backend import Backend, Drafter, Result
from ..choice import choose_tokens
from ..request_state import RequestState
from ..sampler import Sampler
from ..scheduling.scheduler import Scheduler
from ..sequence import Chunk, Sequence

MIN_SPEEDUP = 1.05
DECAY = 0.85  # of an acceptance rate's counts, for each draft
IDLE_DECAY = 0.97  # the same for a step without a draft, so that a drafter that has missed is tried again


class PromptLookup(Drafter):
    """N-gram drafts: what followed the last few tokens when they last occurred in the prompt or the output."""

    NGRAM_SIZES = (6, 3)

    def __init__(self) -> None:
        self._texts: dict[int, bytearray] = {}  # as bytes, which C searches faster than Python could keep an index

    def propose(self, sequence: Sequence, sampler: Sampler, count: int) -> list[int]:
        text, width = self._texts.setdefault(sequence.id, bytearray()), array("I").itemsize
        text += array("I", sequence.tokens[len(text) // width :]).tobytes()
        for length in self.NGRAM_SIZES:
            ending, end = text[-length * width :], len(text) - width
            while (found := text.rfind(ending, 0, end)) > 0 and found % width:
                end = found + len(ending) - 1
            if found >= 0:
                start = found // width + length
                # A match that runs up to the newest token is a repetition, which may go on.
                return list(islice(cycle(sequence.tokens[start : start + count]), count))
        return []

    def release(self, sequence_id: int) -> None:
        self._texts.pop(sequence_id, None)


@dataclass
class AcceptanceRate:
    """How one drafter has fared on one sequence, lately."""

    drafter: Drafter
    hits: float = 0.0
    tries: float = 0.0

    def best_length(self, max_length: int, batch_size: int, row_cost: float) -> int:
        """The draft length with the best expected speed-up. A draft helps one sequence, and delays them all."""
        chance = (self.hits + self.drafter.first_estimate) / (self.tries + 1)
        cost = row_cost + self.drafter.cost * batch_size
        gains = accumulate(chance**length for length in range(1, max_length + 1))
        speedups = [(1 + gain) / (1 + length * cost) for length, gain in enumerate(gains, 1)]
        return speedups.index(max(speedups)) + 1 if max(speedups, default=0) > MIN_SPEEDUP else 0

    def record(self, accepted: int, drafted: int) -> None:
        self.decay(DECAY)
        self.hits += accepted
        self.tries += min(drafted, accepted + 1)  # Those after the first rejected token were never tried.

    def decay(self, factor: float) -> None:
        self.hits, self.tries = self.hits * factor, self.tries * factor


@dataclass
class Draft:
    tokens: list[int]
    rate: AcceptanceRate  # of the drafter that proposed them
    rows: list[Result] = field(default_factory=list)  # the logits that follow each of them


class Speculator:
    def __init__(self, backend: Backend, scheduler: Scheduler, jobs: Mapping[int, RequestState]) -> None:
        self._backend, self._scheduler, self._jobs = backend, scheduler, jobs
        self._drafters = backend.drafters  # The first that proposes anything is taken.
        self._rates: dict[int, list[AcceptanceRate]] = {}
        self.drafts: dict[int, Draft] = {}  # by job, until they are verified
        self._drafted = self._accepted = 0

    def add_drafts(self, chunks: list[Chunk]) -> list[Chunk]:
        """Only a pure decode step, with no sequence waiting, has arithmetic to spare."""
        capacity = self._backend.capacity
        if not capacity.draft_length or self._scheduler.waiting or any(len(chunk.tokens) > 1 for chunk in chunks):
            return chunks
        max_length = min(capacity.draft_length, capacity.prefill_tokens // len(chunks))
        return [self._add_draft(chunk, max_length, len(chunks)) for chunk in chunks]

    def _add_draft(self, chunk: Chunk, max_length: int, batch_size: int) -> Chunk:
        job = self._jobs[chunk.id]
        sequence = job.sequence
        if sequence.pending > 1 or sequence.needs_all_logits:
            return chunk
        max_length = min(max_length, job.max_length - len(sequence.tokens) - 1)
        if chunk.id not in self._rates:
            self._rates[chunk.id] = list(map(AcceptanceRate, self._drafters))
        for rate in self._rates[chunk.id]:
            count = rate.best_length(max_length, batch_size, self._backend.row_cost(chunk.id, batch_size))
            if count and (tokens := rate.drafter.propose(sequence, job.sampler, count)):
                chunk = self._scheduler.append_draft(sequence, chunk, tokens)
                if len(chunk.tokens) > 1:
                    self.drafts[chunk.id] = Draft(chunk.tokens[1:], rate)
                break
            rate.decay(IDLE_DECAY)
        return chunk

    def set_drafts_aside(self, results: list[Result]) -> list[Result]:
        """The results as they would be without drafts. The further rows are kept for `verify`."""
        return [self._first_row(result) for result in results] if self.drafts else results

    def _first_row(self, result: Result) -> Result:
        if result.error:
            self.drafts.pop(result.id, None)
        elif draft := self.drafts.get(result.id):
            result, *draft.rows = result.by_row()
        return result

    def verify(self, job: RequestState) -> list[Message]:
        """While the job's newest token is the drafted one, the row that follows it serves as a step of its own."""
        draft, accepted, events = self.drafts.pop(job.sequence.id), 0, []
        for token_id, row in zip(draft.tokens, draft.rows, strict=True):
            if job.finished or job.sequence.tokens[-1] != token_id or (job.guide and not job.guide.ready):
                break
            accepted += 1
            self._scheduler.accept_draft_token(job.sequence)
            events += job.advance(row, choose_tokens(self._backend, self._jobs, [row])[row.id])
        draft.rate.record(accepted, len(draft.tokens))
        self._drafted, self._accepted = self._drafted + len(draft.tokens), self._accepted + accepted
        return events

    def take_counts(self) -> tuple[int, int]:
        """The tokens drafted, and those accepted, since the last call."""
        counts, self._drafted, self._accepted = (self._drafted, self._accepted), 0, 0
        return counts

    def release(self, job_id: int) -> None:
        self._rates.pop(job_id, None)
        self.drafts.pop(job_id, None)
        for drafter in self._drafters:
            drafter.release(job_id)
