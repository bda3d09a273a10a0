"""The queue of `Invoke` jobs. A call that has started is never made again: it may have had side effects."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, islice

from rollserve_engine.protocol.base import Message
from rollserve_engine.protocol.generate import Advanced, Cancel
from rollserve_engine.protocol.invoke import (
    STREAM_WINDOW,
    Call,
    Consumed,
    Delegated,
    Invoke,
    Part,
    Reply,
    ReplyChunk,
    ReplyEnd,
    Yielding,
)

from ..config.settings.model import ModelSettings
from ..errors import ChunkTimeout, GenerationFailed, OutOfMemory, ServingError, Unavailable
from ..metrics import ModelMetrics
from ..planning.mode import Mode
from ..replicas.worker import Worker, WorkerState
from ..timers import Deadline
from .client import SERVER, Client
from .fair_queue import FairQueue, Shares, Ticket, largest_holder, to_displace
from .request import check_queue_size, displaced, ids

ASYNC_GRACE = 2  # An async worker ends a late call itself, and spares its neighbours.
MAX_INTERLEAVED = 3  # batches on one worker, each with memory of its own; the last place is kept for small requests
SIZE_RATIO = 16  # A body is small beside one of this many times its size.
MIN_SIZE = 512  # Below this, bytes say nothing of a request's cost.
BYTES_PER_TOKEN = 4  # for an estimate of a call's tokens
# A model that shares forwards gets whatever waits, up to these. The bytes stand for tokens, and bound the wait.
SHARED_CALLS, SHARED_BYTES = 64, 32 << 10

WaitDeadline = Callable[[Callable[[ServingError], None], str], Deadline]


@dataclass(eq=False)
class CallBatch:
    """The calls that a worker was sent together."""

    size: int  # of the largest body
    yields: bool = False  # it lets other batches run between its forwards


@dataclass(eq=False)
class Invocation:
    """One call of a handler. It ends once for its client, but its worker stays busy until the handler returns."""

    call: Call
    client: Client = SERVER
    ticket: Ticket = field(init=False)
    timer: Deadline = field(init=False)  # whichever bounds the present stage
    arrived: float = field(default_factory=time.monotonic)
    worker: Worker | None = None
    pinned_to: Worker | None = None  # the only worker that may make it
    size: int = field(init=False)  # of the body, which is all that the front end knows of the cost
    tokens: int = field(init=False)  # an estimate
    batch: CallBatch = field(init=False)  # once it has a worker
    streaming: bool = False
    head: Reply | Delegated | None = None
    pieces: list[bytes] = field(default_factory=list)
    unconsumed: int = 0
    ended: bool = False
    error: ServingError | None = None
    changed: asyncio.Event = field(default_factory=asyncio.Event)

    def __post_init__(self) -> None:
        size = sum(len(part.data) for part in self.call.parts)
        self.size, self.tokens = max(MIN_SIZE, size), -(-size // BYTES_PER_TOKEN)

    def set_timer(self, timer: Deadline) -> None:
        self.timer.stop()
        self.timer = timer
        timer.restart()


class Invoker:
    def __init__(
        self,
        settings: ModelSettings,
        workers: list[Worker],
        metrics: ModelMetrics,
        changed: Callable[[], None],
        wait_deadline: WaitDeadline,
    ) -> None:
        self.mode = Mode.PLAIN
        self.built_in = False  # no user's code sees the calls
        self.invocations: dict[int, Invocation] = {}
        self._settings, self._workers, self._metrics = settings, workers, metrics
        self._changed, self._wait_deadline = changed, wait_deadline
        self._shares = Shares()
        self._queue: FairQueue[Invocation] = FairQueue()
        self._control_requests: dict[Worker, list[Invocation]] = {}  # Each stays until it is finished.
        self._filling: asyncio.TimerHandle | None = None
        self._takes_all = False  # A batch is whatever waits.

    def share_forwards(self) -> None:
        """Unless `batch_size` asks for batches of its own, calls go together without waiting for one another."""
        self._takes_all = self._settings.batch_size == 1

    @property
    def slots(self) -> int:
        """The requests that one worker takes at a time."""
        plain = SHARED_CALLS if self._takes_all else self._settings.batch_size
        by_mode = {Mode.PLAIN: plain, Mode.ASYNC: self._settings.max_rolling_batch_size}
        return by_mode.get(self.mode, 1)

    def _room(self, worker: Worker) -> int:
        if (
            worker.state is not WorkerState.READY
            or worker in self._control_requests
            or (worker.calls and self.mode is not Mode.ASYNC)
        ):
            return 0
        return self.slots - len(worker.calls)

    @property
    def waiting(self) -> int:
        """Calls that only take turns with a long one count too: another worker would serve them sooner."""
        interleaved = sum(max(0, len(worker.calls) - self.slots) for worker in self._workers) if self.built_in else 0
        waiting = self._queue.places + interleaved
        return waiting and max(0, waiting - sum(map(self._room, self._workers)))

    def submit(
        self, properties: dict[str, str], parts: list[Part], strict: bool, client: Client = SERVER
    ) -> Invocation:
        invocation = self._with_ticket(Invocation(Call(next(ids), properties, parts, strict), client))
        self._make_room(invocation.ticket)
        self._queue.add(invocation)
        self.invocations[invocation.call.id] = invocation
        invocation.timer = self._wait_deadline(partial(self.end, invocation), "worker")
        invocation.timer.restart()
        self._changed()
        return invocation

    def _with_ticket(self, invocation: Invocation) -> Invocation:
        client = invocation.client
        invocation.ticket = Ticket(self._shares.of(client.name), client.priority, invocation.size // BYTES_PER_TOKEN)
        return invocation

    def _make_room(self, ticket: Ticket) -> None:
        """In the queue, or raise."""
        room = sum(map(self._room, self._workers))
        needed = self._queue.places + 1 - room - self._settings.job_queue_size
        if needed > 0 and (holder := largest_holder(self._queue.shares, ticket)):
            for invocation in to_displace(self._queue.held_by(holder), ticket, needed):
                self.end(invocation, displaced(self._settings))
        check_queue_size(self._queue.places + 1 - room, self._settings)

    def submit_to(self, worker: Worker, properties: dict[str, str], parts: list[Part]) -> Invocation:
        """Such calls are made one at a time, and before any from the queue."""
        invocation = self._with_ticket(Invocation(Call(next(ids), properties, parts), pinned_to=worker))
        self._control_requests.setdefault(worker, []).append(invocation)
        self.invocations[invocation.call.id] = invocation
        # What is ahead of it has timers of its own.
        invocation.timer = Deadline(self._settings.predict_timeout, lambda: None)
        self._changed()
        return invocation

    async def take(self, invocation: Invocation) -> bytes:
        """More of a stream. At the end: nothing, or the error is raised. `head` is set by then."""
        while not invocation.pieces and not invocation.ended:
            invocation.changed.clear()
            await invocation.changed.wait()
        if invocation.error and not invocation.pieces:
            raise invocation.error
        data, invocation.pieces = b"".join(invocation.pieces), []
        if invocation.worker and not invocation.ended:
            invocation.unconsumed -= len(data)
            invocation.timer.restart()
            invocation.worker.send(Consumed(invocation.call.id, len(data)))
        return data

    def end(self, invocation: Invocation, error: ServingError | None = None) -> None:
        """Later calls do nothing."""
        if invocation.ended:
            return
        invocation.ended, invocation.error = True, error
        invocation.changed.set()
        if invocation.worker is None:
            self._forget(invocation)
            return
        invocation.worker.send(Cancel(invocation.call.id))
        if invocation.streaming:
            self._watch_worker(invocation)

    def dispatch(self) -> None:
        for worker, (control, *_) in self._control_requests.items():
            if not control.worker and (self.mode is Mode.ASYNC or not worker.calls):
                self._start([control], worker)
        while self._queue and (free := [worker for worker in self._workers if self._room(worker)]):
            size = self.slots if self.mode is Mode.PLAIN else 1
            batch = list(islice(self._queue, size))
            left = min(one.arrived for one in batch) + self._settings.max_batch_delay / 1000 - time.monotonic()
            if len(batch) < size and left > 0 and not self._takes_all:
                if self._filling:
                    self._filling.cancel()
                self._filling = asyncio.get_running_loop().call_later(left, self._changed)
                return
            self._start(self._alike(batch), min(free, key=lambda worker: worker.in_flight))
        if self._queue and self.built_in:
            for worker in sorted(self._workers, key=lambda worker: worker.in_flight):
                if batch := self._to_interleave(worker):
                    self._start(batch, worker)

    def _alike(self, batch: list[Invocation]) -> list[Invocation]:
        """A batch is answered as a whole, so a small request is not put with a large one that it could overtake."""
        size = batch[0].size
        alike = [one for one in batch if not self.built_in or size / SIZE_RATIO < one.size < size * SIZE_RATIO]
        fitting = sum(total <= SHARED_BYTES for total in accumulate(one.size for one in alike))
        return alike[: max(1, fitting)] if self._takes_all else alike

    def _to_interleave(self, worker: Worker) -> list[Invocation]:
        """What a busy worker may run between the forwards of its long calls."""
        running = {self.invocations[call_id].batch for call_id in worker.calls}
        if (
            worker.state is not WorkerState.READY
            or worker in self._control_requests
            or not 0 < len(running) < MAX_INTERLEAVED
            or not all(batch.yields for batch in running)
        ):
            return []
        smallest = min(batch.size for batch in running)
        if small := [one for one in self._queue if one.size * SIZE_RATIO <= smallest]:
            return self._alike(small[: self.slots])
        # A batch that is not full waits to grow: several part-filled ones would share fewer forwards.
        if len(running) < MAX_INTERLEAVED - 1 and self._queue.places >= self._settings.batch_size:
            return self._alike(list(islice(self._queue, self.slots)))
        return []

    def _start(self, batch: list[Invocation], worker: Worker) -> None:
        worker.send_call(Invoke([invocation.call for invocation in batch]))
        sent = CallBatch(max(invocation.size for invocation in batch))
        for invocation in batch:
            self._queue.discard(invocation)
            invocation.ticket.share.serve(invocation.ticket.tokens)
            invocation.batch = sent
            invocation.worker, invocation.call.parts = worker, []
            worker.calls.add(invocation.call.id)
            self._watch_worker(invocation)
        if self.mode is not Mode.ROLLING and not batch[0].pinned_to:
            self._metrics.called([time.monotonic() - invocation.arrived for invocation in batch])

    def _watch_worker(self, invocation: Invocation) -> None:
        assert invocation.worker
        limit = self._settings.predict_timeout + (ASYNC_GRACE if self.mode is Mode.ASYNC else 0)
        if invocation.streaming:  # It learns that its client has left only when its next item is made.
            limit = max(limit, self._settings.effective_read_timeout)
        invocation.set_timer(Deadline(limit, invocation.worker.kill_as_stuck))

    def handle(self, message: Message) -> bool:
        """False if the message is not about a call."""
        if not isinstance(message, Reply | ReplyChunk | ReplyEnd | Delegated | Advanced | Yielding):
            return False
        if (invocation := self.invocations.get(message.id)) is None:
            return False
        match message:
            case Advanced():  # The handler has returned a stream.
                invocation.streaming = True
                if invocation.ended:
                    self._watch_worker(invocation)
                else:
                    invocation.set_timer(
                        Deadline(self._settings.effective_read_timeout, partial(self._on_read_timeout, invocation))
                    )
            case Yielding():
                invocation.batch.yields = True
                self._changed()
            case Reply(body=bytes(data)) if error := self._size_error(data):
                self._finish(invocation, error)
            case ReplyChunk() if error := self._size_error(message.data):
                self.end(invocation, error)
            case ReplyChunk():
                assert invocation.worker
                # The streams of one dynamic batch take turns, and so do interleaved calls.
                for call_id in invocation.worker.calls if self.mode is Mode.PLAIN else [message.id]:
                    self.invocations[call_id].timer.restart()
                if message.data and not invocation.ended:
                    invocation.pieces.append(message.data)
                    invocation.unconsumed += len(message.data)
                    invocation.changed.set()
            case Reply(body=None):
                invocation.head = message
            case ReplyEnd(error=str(reason)):
                self._finish(invocation, (OutOfMemory if message.status == 507 else GenerationFailed)(reason))
            case ReplyEnd():
                self._finish(invocation)
            case _:
                invocation.head = message
                self._finish(invocation)
        return True

    def _size_error(self, data: bytes) -> ServingError | None:
        if (limit := self._settings.max_output_size) and len(data) > limit:
            return GenerationFailed(f"the handler returned {len(data)} bytes, but option.max_output_size is {limit}")
        return None

    def _on_read_timeout(self, invocation: Invocation) -> None:
        if invocation.unconsumed > STREAM_WINDOW:  # It is the client that is slow, and another timer bounds that.
            invocation.timer.restart()
        else:
            limit = self._settings.effective_read_timeout
            self.end(
                invocation, ChunkTimeout(f"the handler's stream was silent for {limit:g} s (chunked_read_timeout)")
            )

    def recover(self, worker: Worker, fault: str | None) -> None:
        for call_id in list(worker.calls):
            reason = f"the worker {fault or 'was stopped'}; the call is not repeated, since it may have had effects"
            self._finish(self.invocations[call_id], Unavailable(reason))
        for control in list(self._control_requests.get(worker, ())):
            self.end(control, Unavailable(f"the worker {fault or 'was stopped'}"))

    def _finish(self, invocation: Invocation, error: ServingError | None = None) -> None:
        assert invocation.worker
        worker, invocation.worker = invocation.worker, None
        worker.calls.remove(invocation.call.id)
        worker.last_used = time.monotonic()
        # An async handler that blocks has kept the others from starting.
        for other in map(self.invocations.__getitem__, worker.calls):
            if not other.streaming:
                other.timer.restart()
        head = invocation.head
        if not isinstance(head, Delegated):  # The engine counts those exactly.
            invocation.client.count((head and head.prompt_tokens) or invocation.tokens, 0)
        if not (error or invocation.pinned_to) and isinstance(head, Reply) and head.status < 400:
            self._metrics.answered(invocation.arrived)
        self.end(invocation, error)
        self._forget(invocation)

    def _forget(self, invocation: Invocation) -> None:
        invocation.timer.stop()
        self._queue.discard(invocation)
        self.invocations.pop(invocation.call.id, None)
        if (worker := invocation.pinned_to) and invocation in (
            control_requests := self._control_requests.get(worker, [])
        ):
            control_requests.remove(invocation)
            if not control_requests:
                del self._control_requests[worker]
        self._changed()
