"""The queue of `Generate` jobs: hands them to workers, passes on their events, and takes them back after a crash."""

import logging
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from rollserve_engine.protocol.base import Message
from rollserve_engine.protocol.generate import (
    Advanced,
    Cancel,
    Failed,
    Formatted,
    GeneratedToken,
    Preempted,
    PromptScored,
    Tokenize,
    Tokenized,
)
from rollserve_engine.protocol.invoke import Call
from rollserve_engine.schemas.request import GenerationRequest

from ..config.settings.model import ModelSettings
from ..errors import (
    ChunkTimeout,
    ContextLengthExceeded,
    GenerationFailed,
    InvalidInput,
    QueueTimeout,
    ServingError,
    SlowReader,
    Unavailable,
)
from ..metrics import ModelMetrics
from ..replicas.worker import Worker, WorkerState
from ..timers import Clock, Deadline
from .affinity import PrefixAffinity
from .client import SERVER, Client
from .fair_queue import FairQueue, Shares, Ticket, largest_holder, takes_slot, to_displace
from .request import Job, Request, check_queue_size, displaced, ids

log = logging.getLogger("rollserve.queue")

MAX_UNREAD_EVENTS = 4096
# A job whose worker dies this many times with no token in between runs alone. One more crash, and it fails.
ISOLATE_AFTER_CRASHES = 2
# Limits on a worker's Tokenize messages in flight. The rest stay queued here, where a disconnect can still drop them.
MAX_TOKENIZING, MAX_TOKENIZING_LONG = 64, 2
LONG_PROMPTS = 50_000  # characters
COUNT_EVERY = 8  # generated tokens: charging a client for each would slow the front end


class Dispatcher:
    def __init__(
        self, settings: ModelSettings, workers: list[Worker], metrics: ModelMetrics, changed: Callable[[], None]
    ) -> None:
        self.clock = Clock()  # for waits: it stands still while a worker loads
        self.requests: dict[int, Request] = {}
        self.waits_for_memory: Callable[[], bool] = lambda: False
        self.outage: Callable[[], str | None] = lambda: None
        self._settings, self._workers, self._metrics, self._changed = settings, workers, metrics, changed
        self._shares = Shares()
        self._untokenized: FairQueue[Request] = FairQueue()
        self._affinity = PrefixAffinity()
        self._jobs: dict[int, Job] = {}
        self._queue: FairQueue[Job] = FairQueue()

    @property
    def waiting(self) -> int:
        """Prompts for which no worker has a slot."""
        return max(0, self._unplaced() - self._free_slots())

    def _unplaced(self) -> int:
        return self._queue.places + self._untokenized.places

    def _free_slots(self) -> int:
        return sum(self._settings.max_rolling_batch_size - len(worker.jobs) for worker in self._ready_workers())

    def _ready_workers(self) -> list[Worker]:
        return [worker for worker in self._workers if worker.state is WorkerState.READY]

    def submit(
        self, generation: GenerationRequest, formatter_call: Call | None = None, client: Client = SERVER
    ) -> Request:
        ticket = Ticket(self._shares.of(client.name), client.priority, places=generation.outputs)
        self._make_room(ticket)
        if salt := client.salted(generation.parameters.cache_salt):
            generation = replace(generation, parameters=replace(generation.parameters, cache_salt=salt))
        if limit := self._settings.max_output_len:
            length = min(generation.parameters.max_new_tokens, limit)
            generation = replace(
                generation, parameters=replace(generation.parameters, max_new_tokens=length, max_tokens_limit=limit)
            )
        request = Request(next(ids), generation, formatter_call, client)
        request.ticket = ticket
        self._untokenized.add(request)
        self.requests[request.id] = request
        request.queue_timer = self._wait_deadline(request)
        request.queue_timer.restart()
        self._changed()
        return request

    def _make_room(self, ticket: Ticket) -> None:
        """In the queue, or raise."""

        def waiting() -> int:
            return self._unplaced() + ticket.places - self._free_slots()

        needed = waiting() - self._settings.job_queue_size
        if needed > 0 and (holder := largest_holder(self._untokenized.shares + self._queue.shares, ticket)):
            tokenized = {job.request for job in self._queue.held_by(holder) if not job.request.started}
            for request in to_displace([*self._untokenized.held_by(holder), *tokenized], ticket, needed):
                self.end(request, displaced(self._settings))
        check_queue_size(waiting(), self._settings, "prompt(s)")

    def end(self, request: Request, error: ServingError | None = None) -> None:
        """End a request, and stop whatever is still being done for it. Later calls do nothing."""
        if request.ended:
            return
        request.ended, request.error, request.stats.ended = True, error, time.monotonic()
        request.queue_timer.stop()
        self._untokenized.discard(request)
        for job in list(request.jobs):
            if job.worker:
                job.worker.send(Cancel(job.id))
            self._forget(job)
        del self.requests[request.id]
        request.wake()
        self._changed()

    def dispatch(self) -> None:
        workers = self._ready_workers()
        if not workers:
            return
        self._send_to_tokenize(workers)
        candidates = [worker for worker in workers if self._has_room(worker)]
        placed = []
        for job in self._queue if candidates else ():
            if not candidates:
                break
            isolated = job.crashes >= ISOLATE_AFTER_CRASHES
            shareable = job.prompt_ids if self._settings.prefix_caching and not isolated else []
            worker = self._affinity.choose(shareable, candidates, job.request.client.session)
            if not (isolated and worker.jobs):
                self._place(job, worker)
                placed.append(job)
            # An isolated job has its worker to itself, or keeps others from it until it is empty.
            if isolated or len(worker.jobs) >= self._settings.max_rolling_batch_size:
                candidates.remove(worker)
        for job in placed:
            self._queue.discard(job)
        while self._queue and self._take_slot(workers):
            pass

    def _place(self, job: Job, worker: Worker) -> None:
        job.worker, job.request.started = worker, True
        job.ticket.share.slots += 1
        if job.first_scheduled is None:
            job.ticket.share.serve(job.ticket.tokens)
        worker.jobs.add(job.id)
        worker.send(job.as_message())

    def _put_back(self, job: Job) -> None:
        job.worker = None
        job.ticket.share.slots -= 1
        self._set_waiting(job)
        self._queue.add(job)

    def _take_slot(self, workers: list[Worker]) -> bool:
        """From the youngest job of the client that holds the most, which is replayed later as after a crash."""
        full = (worker for worker in workers if len(worker.jobs) >= self._settings.max_rolling_batch_size)
        running = (self._jobs[job_id] for worker in full for job_id in worker.jobs)
        victim = max(
            (job for job in running if job.crashes < ISOLATE_AFTER_CRASHES),
            key=lambda job: (job.ticket.priority, job.ticket.share.slots, job.ticket.arrival),
            default=None,
        )
        if not (victim and (worker := victim.worker)):
            return False
        heads = (job for job in self._queue.heads() if job.crashes < ISOLATE_AFTER_CRASHES)
        if not (taker := next((job for job in heads if takes_slot(job.ticket, victim.ticket)), None)):
            return False
        worker.send(Cancel(victim.id))
        worker.jobs.remove(victim.id)
        del self._jobs[victim.id]
        victim.id = next(ids)  # The events that are still on their way are dropped, and made again.
        self._jobs[victim.id] = victim
        self._put_back(victim)
        self._metrics.slots_taken.inc()
        self._queue.discard(taker)
        self._place(taker, worker)
        return True

    def _send_to_tokenize(self, workers: list[Worker]) -> None:
        for request in self._untokenized:
            if request.worker:
                continue
            free = [worker for worker in workers if len(worker.tokenizing) < MAX_TOKENIZING]
            if not free:
                break
            if long := request.generation.characters > LONG_PROMPTS or bool(request.generation.images):
                free = [worker for worker in free if sum(worker.tokenizing.values()) < MAX_TOKENIZING_LONG]
            if free:
                request.worker = min(free, key=lambda worker: worker.in_flight)
                request.worker.tokenizing[request.id] = long
                generation = request.generation
                asked = generation.prompts, generation.parameters, generation.names, generation.only_tokenize
                request.worker.send(Tokenize(request.id, *asked, generation.with_pieces))

    def _has_room(self, worker: Worker) -> bool:
        if len(worker.jobs) == 1 and self._jobs[next(iter(worker.jobs))].crashes >= ISOLATE_AFTER_CRASHES:
            return False
        return len(worker.jobs) < self._settings.max_rolling_batch_size

    def handle(self, worker: Worker, message: Message) -> None:
        """Events of requests that have ended meanwhile are dropped."""
        if type(message) is GeneratedToken:
            if job := self._jobs.get(message.id):
                self._on_token(job, message)
            return
        if isinstance(message, Tokenized | Failed) and worker.tokenizing.pop(message.id, None) is not None:
            worker.last_used = time.monotonic()
            self._changed()
        match message:
            case Advanced() if job := self._jobs.get(message.id):
                self._on_progress(job)
            case Preempted() if job := self._jobs.get(message.id):
                self._metrics.preemptions.inc()
                self._set_waiting(job)
            case PromptScored() | Formatted() if job := self._jobs.get(message.id):
                job.request.events.append((job.index, message))
                if isinstance(message, PromptScored) and message.last:
                    job.first_token = time.monotonic()
                    self._finish(job)
            case Tokenized() if (request := self.requests.get(message.id)) and not request.jobs:
                self._enqueue(request, message)
            case Failed() if (
                failed := self._jobs[message.id].request if message.id in self._jobs else self.requests.get(message.id)
            ):
                kind = InvalidInput if message.bad_request else Unavailable if message.passing else GenerationFailed
                self.end(failed, (ContextLengthExceeded if message.too_long else kind)(message.message))

    def recover(self, worker: Worker) -> None:
        """Take back what a dead worker held. Its jobs get their old places in the queue."""
        jobs = [self._jobs[job_id] for job_id in sorted(worker.jobs, reverse=True)]
        has_suspect_job = any(job.crashes for job in jobs)
        for job in jobs:
            if job.request.ended:
                continue
            job.crashes += job.running
            job.request.stats.resumptions += job.running
            self._metrics.resumptions.inc(job.running)
            self._put_back(job)
            self._fail_if_repeated(job.request, job.crashes)
        for request in [self.requests[id] for id in worker.tokenizing if id in self.requests]:
            request.worker = None
            request.crashes += not has_suspect_job
            request.queue_timer.restart()
            self._fail_if_repeated(request, request.crashes)

    def _fail_if_repeated(self, request: Request, crashes: int) -> None:
        if crashes > ISOLATE_AFTER_CRASHES:
            message = f"the worker died {crashes} times in a row on this request, so it is not tried again"
            log.error("Gave up on a request: %s", message)
            self.end(request, GenerationFailed(message))

    def _enqueue(self, request: Request, tokenized: Tokenized) -> None:
        if request.generation.only_tokenize:
            request.events.append((0, tokenized))
            self.end(request)
            return
        longest, limit = max(map(len, tokenized.prompt_ids)), self._settings.max_input_len
        if limit and longest > limit:
            problem = f"a prompt has {longest} tokens, but option.max_input_len is {limit}; shorten it"
            self.end(request, ContextLengthExceeded(problem))
            return
        self._untokenized.discard(request)
        request.client.count(sum(map(len, tokenized.prompt_ids)), 0)
        request.queue_timer.stop()
        request.events.append((0, tokenized))
        generation = request.generation
        pairs = zip(tokenized.images, generation.images, strict=True)
        request.images = [replace(placed, data=given.data) for placed, given in pairs]
        self._metrics.images.inc(len(request.images))
        for index in range(generation.outputs):
            job = Job(
                next(ids),
                request,
                index,
                tokenized.prompt_ids[index // generation.copies],
                generation.parameters_for(index),
            )
            job.ticket = Ticket(request.ticket.share, request.ticket.priority, len(job.prompt_ids))
            job.queue_timer = self._wait_deadline(request)
            job.read_timer = Deadline(self._settings.effective_read_timeout, partial(self._on_read_timeout, job))
            job.queue_timer.restart()
            request.jobs.add(job)
            self._jobs[job.id] = job
            self._queue.add(job)
        self._changed()

    def _on_progress(self, job: Job) -> None:
        job.read_timer.restart()
        if not job.running:
            job.running = True
            job.queue_timer.stop()
            if job.first_scheduled is None:
                job.first_scheduled = time.monotonic()
                job.request.stats.first_scheduled = job.request.stats.first_scheduled or job.first_scheduled
                self._metrics.admitted(job.first_scheduled - job.request.arrived, len(job.prompt_ids))

    def _on_token(self, job: Job, token: GeneratedToken) -> None:
        request = job.request
        if job.crashes:
            job.crashes = 0
            self._changed()
        if not job.generated:
            job.first_token, job.cached_tokens = time.monotonic(), token.cached_tokens
            request.stats.first_token = request.stats.first_token or job.first_token
            self._metrics.time_to_first_token.observe(job.first_token - request.arrived)
        job.generated.append(token.token_id)
        if request.formatter_call:
            job.logprobs.append(token.logprob)
        self._metrics.tokens += 1
        if not len(job.generated) % COUNT_EVERY:
            self._count_tokens(job)
        job.read_timer.restart()
        request.events.append((job.index, token))
        request.wake()
        if token.finish_reason:
            request.stats.finish_reasons.append(token.finish_reason)
            self._finish(job)
        elif len(request.events) > MAX_UNREAD_EVENTS * (2 if request.formatter_call else 1):
            self.end(request, SlowReader(f"the client fell more than {MAX_UNREAD_EVENTS} tokens behind"))

    def _count_tokens(self, job: Job) -> None:
        tokens, job.counted = len(job.generated) - job.counted, len(job.generated)
        job.ticket.share.serve(tokens)
        job.request.client.count(0, tokens)

    def _finish(self, job: Job) -> None:
        request = job.request
        self._metrics.finished(request.arrived, job.first_token, len(job.generated))
        request.wake()
        self._forget(job)
        self._changed()
        if not request.jobs:
            self.end(request)

    def _set_waiting(self, job: Job) -> None:
        job.running = False
        job.read_timer.stop()
        job.queue_timer.restart()

    def _wait_deadline(self, request: Request) -> Deadline:
        return self.wait_deadline(
            partial(self.end, request), "batch slot", lambda: any(job.running for job in request.jobs)
        )

    def wait_deadline(
        self, give_up: Callable[[ServingError], None], wanted: str, is_served: Callable[[], bool] = lambda: False
    ) -> Deadline:
        """It does not run out while `is_served`: a request of many prompts may fill the batch by itself."""

        def expired() -> None:
            # By default this timer and the one that finds a frozen worker run out together; let the restart go first.
            if is_served() or any(worker.dying for worker in self._workers):
                deadline.restart()
            elif outage := self.outage():
                give_up(QueueTimeout(f"no worker was ready within {limit:g} s (queue_timeout): {outage}"))
            else:
                what = "memory, which other models hold," if self.waits_for_memory() else wanted
                give_up(QueueTimeout(f"no {what} came free within {limit:g} s (queue_timeout)"))

        limit = self._settings.effective_queue_timeout
        deadline = Deadline(limit, expired, self.clock.now)
        return deadline

    def _on_read_timeout(self, job: Job) -> None:
        stage = f"after {len(job.generated)} token(s)" if job.generated else "before its first token"
        limit = self._settings.effective_read_timeout
        self.end(
            job.request, ChunkTimeout(f"the model made no progress for {limit:g} s (chunked_read_timeout), {stage}")
        )

    def _forget(self, job: Job) -> None:
        job.queue_timer.stop()
        job.read_timer.stop()
        job.request.jobs.remove(job)
        del self._jobs[job.id]
        self._queue.discard(job)
        self._count_tokens(job)
        if job.worker:
            job.ticket.share.slots -= 1
            job.worker.jobs.remove(job.id)
            job.worker.last_used = time.monotonic()
