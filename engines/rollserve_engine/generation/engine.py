"""One step of continuous batching: schedule chunks, run them on the back end, and update the requests."""

import time
from collections.abc import Iterator

from ..protocol.base import Message
from ..protocol.control import Status
from ..protocol.generate import Advanced, Failed, Generate, Preempted
from .backend import Backend, Capacity, Result
from .choice import choose_tokens
from .disk_prefixes import DiskPrefixes
from .guide import Guide
from .image_queue import ImageQueue
from .mask_wait import MaskWait
from .request_state import RequestState
from .scheduling.back_off import BackOff, StepOutOfMemory
from .scheduling.block_pool import BlockPool
from .scheduling.cache_manager import CacheManager
from .scheduling.recurrent_state import RecurrentStateManager
from .scheduling.scheduler import Scheduler
from .scheduling.sliding_window import SlidingWindowManager, longest_chunk
from .sequence import Chunk
from .speculation.speculator import Speculator

IDLE_STATES = 4  # as `Capacity.idle_blocks`, for the checkpoints of recurrent state


def _other_caches(capacity: Capacity, shares_prefixes: bool) -> Iterator[CacheManager]:
    if capacity.sliding_window:
        pool = BlockPool(capacity.window_blocks, capacity.idle_blocks)
        max_chunk = longest_chunk(capacity.prefill_tokens, capacity.bidirectional_tokens)
        yield SlidingWindowManager(pool, capacity.block_size, capacity.sliding_window, max_chunk)
    if capacity.state_slots:
        pool = BlockPool(capacity.state_slots, capacity.idle_blocks and IDLE_STATES)
        yield RecurrentStateManager(pool, capacity.block_size, shares_prefixes)


class Engine:
    def __init__(self, backend: Backend, max_batch_size: int, prefix_caching: bool = True) -> None:
        capacity = backend.capacity
        self.backend = backend
        shares_prefixes = prefix_caching and capacity.shares_prefixes
        self.scheduler = Scheduler(
            capacity.blocks,
            capacity.block_size,
            max_batch_size,
            capacity.prefill_tokens,
            share_prefixes=shares_prefixes,
            long_prefill_chunk=capacity.gentle_chunk,
            idle_blocks=capacity.idle_blocks,
            short_rope_length=capacity.short_rope_length,
            other_caches=_other_caches(capacity, shares_prefixes),
            heavy_rows=capacity.heavy_rows,
        )
        self._back_off = BackOff(self.scheduler, bool(capacity.state_slots) or not capacity.shares_prefixes)
        self.jobs: dict[int, RequestState] = {}
        self._cancelled_in_flight: set[int] = set()
        self._events: list[Message] = []
        self._prefix_hit_tokens = 0
        self._speculator = Speculator(backend, self.scheduler, self.jobs)
        self._mask_wait = MaskWait()
        self._images = backend.images and ImageQueue(backend.images, self.scheduler)
        self.disk = None
        if backend.prefix_store and shares_prefixes:
            self.disk = DiskPrefixes(backend.prefix_store, backend, self.scheduler)

    def add(self, request: Generate, guide: Guide | None = None) -> None:
        if request.images and not self._images:  # The worker that tokenized it had them.
            self._events.append(Failed(request.id, f"this model takes no images: {self.backend.why_no_images}"))
            return
        job = self.jobs[request.id] = RequestState(request, self.backend, guide)
        if guide:
            self._mask_wait.guides[request.id] = guide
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
        scheduler, used = self.scheduler, len(self.scheduler.pool.ref_counts) * self.scheduler.block_size
        counts, self._prefix_hit_tokens = (self._prefix_hit_tokens, *self._speculator.take_counts()), 0
        return Status(len(scheduler.running), used, *counts, self.backend.trouble, self.backend.take_coverage())

    def schedule(self) -> list[Chunk]:
        output = self.scheduler.schedule()
        self._release_preempted(output.preempted)
        for job_id in output.admitted:
            self.backend.announce(job_id, self.jobs[job_id].prompt_length, self.jobs[job_id].max_length)
            self._events.append(Advanced(job_id))
        for sequence in output.reading:
            assert self.disk
            self.disk.start_read(sequence)
        # The engine is getting on, so their silence must not be taken for a stall.
        self._events += map(Advanced, output.deferred)
        self._prefix_hit_tokens += output.prefix_hit_tokens
        return output.chunks

    def _release_preempted(self, job_ids: list[int]) -> None:
        for job_id in job_ids:
            self.backend.release(job_id)
            self._events.append(Preempted(job_id))

    def _compute(self, chunks: list[Chunk]) -> list[Result]:
        self._back_off.calm_steps += 1
        try:
            if chunks:
                self.backend.submit(self._speculator.add_drafts(chunks))
            return self.backend.collect()
        except StepOutOfMemory as error:
            for chunk in chunks:
                self._speculator.drafts.pop(chunk.id, None)
            if (preempted := self._back_off.shrink(chunks)) is None:
                return [Result(chunk.id, error=f"out of memory even in a step of its own: {error}") for chunk in chunks]
            self._release_preempted(preempted)
            return []

    def run(self, chunks: list[Chunk]) -> None:
        started = time.monotonic()
        results = self._compute(chunks)
        self._events += self.backend.take_notices()
        results = self._mask_wait.take_ready(results, idle=not chunks)
        self._update(self._speculator.set_drafts_aside(results))
        if self.disk:
            self._finish_reads(self.disk, idle=not chunks)
        if self._images:
            self._update(self._images.take_turn(time.monotonic() - started if chunks else None))

    def _finish_reads(self, disk: DiskPrefixes, *, idle: bool) -> None:
        for sequence, succeeded in disk.finished_reads(idle=idle):
            self.scheduler.complete_reads(sequence, succeeded=succeeded)
            self._prefix_hit_tokens += sequence.computed
            if sequence.id in self._cancelled_in_flight:
                self._remove(self.jobs[sequence.id])

    def _update(self, results: list[Result]) -> None:
        choices = choose_tokens(self.backend, self.jobs, results)
        for result in results:
            job = self.jobs[result.id]
            cancelled = result.id in self._cancelled_in_flight
            self.scheduler.complete(job.sequence, succeeded=result.error is None and not cancelled)
            if not cancelled:
                self._events += job.advance(result, choices.get(result.id))
                if result.id in self._speculator.drafts:
                    self._events += self._speculator.verify(job)
            if self.disk and (job.finished or job.sequence.computed == job.prompt_length):
                self.disk.save(job.sequence)
            if cancelled or job.finished:
                self._remove(job)

    def _remove(self, job: RequestState) -> None:
        job_id = job.sequence.id
        self.scheduler.remove(job.sequence)
        self._back_off.sequence_ended()
        self.backend.release(job_id)
        self._speculator.release(job_id)
        self._mask_wait.guides.pop(job_id, None)
        self._cancelled_in_flight.discard(job_id)
        del self.jobs[job_id]
        if self._images:
            self._images.drop_unwanted()
