"""The step: schedule, run, turn the results into events."""

import logging

from ..protocol.base import Message
from ..protocol.control import Status
from ..protocol.generate import Advanced, Failed, Generate, Preempted
from .backend import Backend, Result
from .batch_sampler import Choice, choose_together
from .guide import GrammarError, Guide, wait_for_any
from .request_state import GenerationError, RequestState
from .scheduler import Scheduler
from .sequence import Chunk
from .speculation.speculator import Speculator

log = logging.getLogger(__name__)


class Engine:
    def __init__(self, backend: Backend, max_batch_size: int, prefix_caching: bool = True) -> None:
        capacity = backend.capacity
        self.backend = backend
        self.scheduler = Scheduler(
            capacity.blocks,
            capacity.block_size,
            max_batch_size,
            capacity.prefill_tokens,
            share_prefixes=prefix_caching and capacity.shares_prefixes,
            gentle_chunk=capacity.gentle_chunk,
            idle_blocks=capacity.idle_blocks,
        )
        self.jobs: dict[int, RequestState] = {}
        self._cancelled_in_flight: set[int] = set()
        self._events: list[Message] = []
        self._prefix_hit_tokens = self._drafted = self._accepted = 0
        self._speculator = Speculator(backend.drafters)
        self._drafts: dict[int, list[int]] = {}
        self._guides: dict[int, Guide] = {}
        self._held_back: list[Result] = []

    def add(self, request: Generate, guide: Guide | None = None) -> None:
        job = self.jobs[request.id] = RequestState(request, self.backend, guide)
        if guide:
            self._guides[request.id] = guide
        self.scheduler.add(job.sequence)

    def cancel(self, job_id: int) -> None:
        job = self.jobs.get(job_id)
        if job is None:  # It ended while the cancellation was on its way.
            return
        if job.sequence.in_flight:
            self._cancelled_in_flight.add(job_id)
            self.backend.release(job_id)
        else:
            self._remove(job)

    def take_events(self) -> list[Message]:
        events, self._events = self._events, []
        return events

    def take_status(self) -> Status:
        scheduler, used = self.scheduler, len(self.scheduler.pool.holders) * self.scheduler.block_size
        counts = self._prefix_hit_tokens, self._drafted, self._accepted
        self._prefix_hit_tokens = self._drafted = self._accepted = 0
        return Status(len(scheduler.running), used, *counts, self.backend.trouble, self.backend.take_coverage())

    def schedule(self) -> list[Chunk]:
        plan = self.scheduler.schedule()
        for job_id in plan.preempted:
            self.backend.release(job_id)
            self._events.append(Preempted(job_id))
        for job_id in plan.admitted:
            self.backend.announce(job_id, self.jobs[job_id].prompt_length, self.jobs[job_id].max_length)
            self._events.append(Advanced(job_id))
        self._prefix_hit_tokens += plan.prefix_hit_tokens
        return plan.chunks

    def run(self, chunks: list[Chunk]) -> None:
        if chunks:
            self.backend.submit(self._with_drafts(chunks))
        results = self.backend.collect()
        self._events += self.backend.take_notices()
        if self._guides:
            results = self._hold_back(results, idle=not chunks)
        choices = (self._choose_together if self.backend.samples_on_device else self._draw_together)(results)
        for result in results:
            job = self.jobs[result.id]
            cancelled = result.id in self._cancelled_in_flight
            self._cancelled_in_flight.discard(result.id)
            self.scheduler.complete(job.sequence, succeeded=result.error is None and not cancelled)
            draft = self._drafts.pop(result.id, None)
            if draft and not (cancelled or result.error):
                self._check_draft(job, draft, result)
            elif not cancelled:
                self._events += self._advance(job, result, choices.get(result.id))
            if cancelled or job.finished:
                self._remove(job)

    def _hold_back(self, results: list[Result], *, idle: bool) -> list[Result]:
        """A job whose mask is not ready stays in flight, and the steps go on without it."""
        earlier, self._held_back = self._held_back, []
        if idle and earlier and not results:
            wait_for_any([self._guides[result.id] for result in earlier])
        ready = []
        for result in earlier + results:
            if result.logits is not None and self._lacks_mask(result.id):
                self._held_back.append(result._replace(logits=result.logits.clone()))
            else:
                ready.append(result)
        return ready

    def _lacks_mask(self, job_id: int) -> bool:
        return job_id in self._guides and not self._guides[job_id].ready

    def _with_drafts(self, chunks: list[Chunk]) -> list[Chunk]:
        """Only a step that is all single tokens, with nobody waiting, has arithmetic to spare."""
        capacity = self.backend.capacity
        if not capacity.draft_length or self.scheduler.waiting or any(len(chunk.tokens) > 1 for chunk in chunks):
            return chunks
        most = min(capacity.draft_length, capacity.prefill_tokens // len(chunks))
        return [self._with_draft(chunk, most, len(chunks)) for chunk in chunks]

    def _with_draft(self, chunk: Chunk, most: int, sequences: int) -> Chunk:
        job = self.jobs[chunk.id]
        sequence = job.sequence
        if sequence.pending > 1 or sequence.needs_all_logits:
            return chunk
        most = min(most, job.max_length - len(sequence.tokens) - 1)
        if draft := self._speculator.propose(sequence, job.sampler, most, sequences):
            chunk = self.scheduler.lengthen(sequence, chunk, draft)
            self._drafts[chunk.id] = chunk.tokens[1:]
        return chunk

    def _check_draft(self, job: RequestState, draft: list[int], result: Result) -> None:
        """Each row is used as if it were a step of its own, for as long as the guesses before it were right."""
        first, *rows = result.by_row()
        self._events += self._advance(job, first, None)
        accepted = 0
        for guess, row in zip(draft, rows, strict=True):
            if job.finished or job.sequence.tokens[-1] != guess or self._lacks_mask(result.id):
                break
            accepted += 1
            self.scheduler.confirm(job.sequence)
            self._events += self._advance(job, row, None)
        self._speculator.learn(result.id, accepted, len(draft))
        self._drafted, self._accepted = self._drafted + len(draft), self._accepted + accepted

    def _choose_together(self, results: list[Result]) -> dict[int, Choice | None]:
        """A job that gets no choice here makes its own, and so meets any error alone."""
        due = {
            result.id: (result.logits, draw)
            for result in results
            if result.logits is not None and result.id not in self._drafts and (draw := self.jobs[result.id].due_draw)
        }
        try:
            return dict(zip(due, choose_together(list(due.values())), strict=True))
        except Exception:
            log.exception("Sampling the batch failed")
            return {}

    def _draw_together(self, results: list[Result]) -> dict[int, Choice | None]:
        """The same on a CPU, where the kernel's threads share the rows."""
        due = [
            (result.id, self.jobs[result.id].sampler.drawing(result.logits), result.best[1])
            for result in results
            if result.logits is not None
            and result.best
            and result.id not in self._drafts
            and self.jobs[result.id].leaves_to_kernel(result.best[1])
        ]
        if not (due and self.backend.draw_tokens):
            return {}
        drawn = self.backend.draw_tokens([drawing for _, drawing, _ in due])
        return {id: Choice(token, best + gap, []) for (id, _, best), (token, gap) in zip(due, drawn, strict=True)}

    def _advance(self, job: RequestState, result: Result, choice: Choice | None) -> list[Message]:
        error = result.error
        if error is None:
            try:
                return job.advance(result, choice) or [Advanced(result.id)]
            except GrammarError as refusal:
                job.finished = True
                return [Failed(result.id, str(refusal), bad_request=True)]
            except GenerationError as known:
                error = str(known)
            except Exception as unexpected:  # One request's fault must not end its neighbours.
                log.exception("Generation failed")
                error = f"{type(unexpected).__name__}: {unexpected}"
        job.finished = True
        return [Failed(result.id, error, passing=bool(result.error and self.backend.trouble))]

    def _remove(self, job: RequestState) -> None:
        self.scheduler.remove(job.sequence)
        self.backend.release(job.sequence.id)
        self._speculator.release(job.sequence.id)
        self._guides.pop(job.sequence.id, None)
        del self.jobs[job.sequence.id]
