"""A model's one queue: hands jobs to workers, passes their events on, and takes the jobs back when a worker dies."""

import logging
import time
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from itertools import count

from rollserve_engine.protocol.messages import (
    Advanced,
    Cancel,
    Failed,
    Generate,
    Message,
    Preempted,
    PromptScored,
    Token,
    Tokenize,
    Tokenized,
)
from rollserve_engine.schemas.request import GenerationRequest

from ..config.model_settings import ModelSettings
from ..errors import ChunkTimeout, GenerationFailed, InvalidInput, QueueFull, ServingError, SlowReader, Unavailable
from ..metrics import ModelMetrics
from .deadline import Clock, Deadline
from .request import Job, Request
from .worker import State, Worker

log = logging.getLogger("rollserve.queue")

MAX_UNREAD_EVENTS = 4096
# A job that meets this many deaths with no token between them runs alone; one more, and it is the cause.
SUSPECT_STRIKES = 2


class Dispatcher:
    def __init__(
        self, settings: ModelSettings, workers: list[Worker], metrics: ModelMetrics, changed: Callable[[], None]
    ) -> None:
        self.clock = Clock()  # for waits: it stands still while a worker loads
        self.requests: dict[int, Request] = {}
        self._settings, self._workers, self._metrics, self._changed = settings, workers, metrics, changed
        self._ids = count(1)
        self._untokenized: dict[int, Request] = {}
        self._jobs: dict[int, Job] = {}
        self._queue: OrderedDict[int, Job] = OrderedDict()

    @property
    def waiting(self) -> int:
        """Prompts for which no worker has a slot."""
        wanted = len(self._queue) + sum(request.body.outputs for request in self._untokenized.values())
        return max(0, wanted - self._free_slots())

    def _free_slots(self) -> int:
        return sum(self._settings.max_rolling_batch_size - len(worker.jobs) for worker in self._ready_workers())

    def _ready_workers(self) -> list[Worker]:
        return [worker for worker in self._workers if worker.state is State.READY]

    def submit(self, body: GenerationRequest) -> Request:
        request = Request(next(self._ids), body)
        self._untokenized[request.id] = request
        if self.waiting > self._settings.job_queue_size:
            del self._untokenized[request.id]
            raise QueueFull(
                f"the queue is full: at most {self._settings.job_queue_size} prompt(s) may wait (job_queue_size)"
            )
        self.requests[request.id] = request
        request.waiting = self._wait_deadline(request)
        request.waiting.restart()
        self._changed()
        return request

    def end(self, request: Request, error: ServingError | None = None) -> None:
        """End a request, and stop whatever is still being done for it. Later calls do nothing."""
        if request.ended:
            return
        request.ended, request.error = True, error
        request.waiting.stop()
        self._stop_tokenizing(request)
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
        for request in self._untokenized.values():
            if request.worker is None:
                request.worker = min(workers, key=lambda worker: worker.load)
                request.worker.tokenizing.add(request.id)
                request.worker.send(Tokenize(request.id, request.body.prompts, request.body.parameters))

        candidates = [worker for worker in workers if self._has_room(worker)]
        placed = []
        for job in self._queue.values():
            if not candidates:
                break
            worker = min(candidates, key=lambda worker: len(worker.jobs))
            suspect = job.strikes >= SUSPECT_STRIKES
            if not (suspect and worker.jobs):
                job.worker = worker
                worker.jobs.add(job.id)
                worker.send(Generate(job.id, job.prompt_ids, job.parameters, job.generated))
                placed.append(job.id)
            # A suspect has its worker to itself, or keeps others from it until it is empty.
            if suspect or len(worker.jobs) >= self._settings.max_rolling_batch_size:
                candidates.remove(worker)
        for job_id in placed:
            del self._queue[job_id]

    def _has_room(self, worker: Worker) -> bool:
        if len(worker.jobs) == 1 and self._jobs[next(iter(worker.jobs))].strikes >= SUSPECT_STRIKES:
            return False
        return len(worker.jobs) < self._settings.max_rolling_batch_size

    def handle(self, message: Message) -> None:
        """Events of requests that have ended meanwhile are dropped."""
        match message:
            case Token() if job := self._jobs.get(message.id):
                self._on_token(job, message)
            case Advanced() if job := self._jobs.get(message.id):
                self._on_progress(job)
            case Preempted() if job := self._jobs.get(message.id):
                self._metrics.preemptions.inc()
                self._set_waiting(job)
            case PromptScored() if job := self._jobs.get(message.id):
                job.request.events.append((job.index, message))
            case Tokenized() if request := self._untokenized.get(message.id):
                self._enqueue(request, message)
            case Failed() if (
                failed := self._jobs[message.id].request if message.id in self._jobs else self.requests.get(message.id)
            ):
                self.end(failed, (InvalidInput if message.bad_request else GenerationFailed)(message.message))

    def recover(self, worker: Worker) -> None:
        """Take back what a dead worker held. Its jobs go to the front of the queue, in their old order."""
        for job in [self._jobs[job_id] for job_id in sorted(worker.jobs, reverse=True)]:
            if job.request.ended:
                continue
            job.worker = None
            job.strikes += job.running
            self._metrics.resumptions.inc(job.running)
            self._set_waiting(job)
            self._queue[job.id] = job
            self._queue.move_to_end(job.id, last=False)
            self._blame(job.request, job.strikes)
        for request in [self.requests[request_id] for request_id in worker.tokenizing]:
            request.worker = None
            request.strikes += 1
            request.waiting.restart()
            self._blame(request, request.strikes)

    def _blame(self, request: Request, strikes: int) -> None:
        if strikes > SUSPECT_STRIKES:
            message = f"the worker died {strikes} times in a row on this request, so it is not tried again"
            log.error("Gave up on a request: %s", message)
            self.end(request, GenerationFailed(message))

    def _enqueue(self, request: Request, tokenized: Tokenized) -> None:
        self._stop_tokenizing(request)
        request.waiting.stop()
        request.events.append((0, tokenized))
        body = request.body
        for index in range(body.outputs):
            job = Job(
                next(self._ids), request, index, tokenized.prompt_ids[index // body.copies], body.parameters_for(index)
            )
            job.waiting = self._wait_deadline(request)
            job.silence = Deadline(self._settings.silence_limit, partial(self._on_silence, job))
            job.waiting.restart()
            request.jobs.add(job)
            self._jobs[job.id] = self._queue[job.id] = job
        self._changed()

    def _on_progress(self, job: Job) -> None:
        job.silence.restart()
        if not job.running:
            job.running = True
            job.waiting.stop()
            if job.first_scheduled is None:
                job.first_scheduled = time.monotonic()
                self._metrics.admitted(job.first_scheduled - job.request.arrived, len(job.prompt_ids))

    def _on_token(self, job: Job, token: Token) -> None:
        request = job.request
        if job.strikes:
            job.strikes = 0
            self._changed()
        if not job.generated:
            job.first_token = time.monotonic()
            self._metrics.time_to_first_token.observe(job.first_token - request.arrived)
        job.generated.append(token.token_id)
        self._metrics.tokens += 1
        job.silence.restart()
        request.events.append((job.index, token))
        request.wake()
        if token.finish_reason:
            self._metrics.finished(request.arrived, job.first_token, len(job.generated))
            self._forget(job)
            self._changed()
            if not request.jobs:
                self.end(request)
        elif len(request.events) > MAX_UNREAD_EVENTS:
            self.end(request, SlowReader(f"the client fell more than {MAX_UNREAD_EVENTS} tokens behind"))

    def _set_waiting(self, job: Job) -> None:
        job.running = False
        job.silence.stop()
        job.waiting.restart()

    def _wait_deadline(self, request: Request) -> Deadline:
        def expired() -> None:
            # By default this timer and the one that finds a frozen worker run out together; the cure goes first.
            if any(worker.dying for worker in self._workers):
                deadline.restart()
            else:
                self.end(request, Unavailable(f"no batch slot came free within {limit:g} s (queue_timeout)"))

        limit = self._settings.wait_limit
        deadline = Deadline(limit, expired, self.clock.now)
        return deadline

    def _on_silence(self, job: Job) -> None:
        stage = f"after {len(job.generated)} token(s)" if job.generated else "before its first token"
        limit = self._settings.silence_limit
        self.end(
            job.request, ChunkTimeout(f"the model made no progress for {limit:g} s (chunked_read_timeout), {stage}")
        )

    def _stop_tokenizing(self, request: Request) -> None:
        self._untokenized.pop(request.id, None)
        if request.worker:
            request.worker.tokenizing.discard(request.id)
            request.worker.last_used = time.monotonic()
            request.worker = None

    def _forget(self, job: Job) -> None:
        job.waiting.stop()
        job.silence.stop()
        job.request.jobs.remove(job)
        del self._jobs[job.id]
        self._queue.pop(job.id, None)
        if job.worker:
            job.worker.jobs.remove(job.id)
            job.worker.last_used = time.monotonic()
