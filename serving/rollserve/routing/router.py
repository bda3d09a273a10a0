"""The way into a model: admits each request, and puts it in the queue of `Generate` jobs or that of `Invoke` jobs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rollserve_engine.protocol.base import Message
from rollserve_engine.protocol.invoke import Call, Part
from rollserve_engine.schemas.request import GenerationRequest

from ..config.settings.model import ModelSettings
from ..errors import ServingError, TooManyPrompts
from ..metrics import ModelMetrics
from ..planning.mode import Mode
from ..planning.spec import ModelSpec
from ..replicas.pool import Pool, RequestQueue
from ..replicas.worker import Worker
from .client import SERVER, Client
from .control_requests import ControlRequests
from .dispatcher import Dispatcher
from .invoker import Invocation, Invoker
from .request import Request


class Router:
    def __init__(
        self, settings: ModelSettings, metrics: ModelMetrics, make_pool: Callable[[RequestQueue], Pool]
    ) -> None:
        self.pool = pool = make_pool(self)
        self.dispatcher = Dispatcher(settings, pool.workers, metrics, pool.schedule_reconcile)
        self.dispatcher.waits_for_memory = lambda: pool.waits_for_memory
        self.dispatcher.outage = lambda: pool.outage
        self.invoker = Invoker(settings, pool.workers, metrics, pool.schedule_reconcile, self.dispatcher.wait_deadline)
        self.control_requests = ControlRequests(self.invoker, pool.workers)
        self._held_open = 0
        self.pause_timers(True)

    async def start(self, spec: ModelSpec) -> None:
        self.invoker.mode, self.invoker.built_in = spec.plan.mode, spec.plan.code is None
        if spec.plan.retrieval and self.invoker.built_in:
            self.invoker.share_forwards()
        await self.pool.start(spec)

    def submit(
        self,
        generation: GenerationRequest,
        formatter_call: Call | None = None,
        *,
        client: Client = SERVER,
        allow_while_draining: bool = False,
    ) -> Request:
        """`allow_while_draining`: it is a later part of a request that is `held_open`."""
        self.pool.admit(allow_while_draining)
        room = self.pool.settings.job_queue_size + self.slots * max(1, len(self.pool.workers))
        if generation.outputs > room:
            raise TooManyPrompts(
                f"the request has {generation.outputs} prompts, but the queue and the batch together hold {room} "
                "(job_queue_size, option.max_rolling_batch_size); split it"
            )
        return self.dispatcher.submit(generation, formatter_call, client)

    def invoke(
        self,
        properties: dict[str, str],
        parts: list[Part],
        *,
        client: Client = SERVER,
        strict: bool,
        allow_while_draining: bool,
    ) -> Invocation:
        self.pool.admit(allow_while_draining)
        return self.invoker.submit(properties, parts, strict, client)

    @contextmanager
    def held_open(self) -> Iterator[None]:
        """Keeps a draining model open for a request with more to submit: its lines, or what its handler passes on."""
        self._held_open += 1
        try:
            yield
        finally:
            self._held_open -= 1
            self.pool.schedule_reconcile()

    # What follows is the pool's view: `RequestQueue`.

    @property
    def waiting(self) -> int:
        return self.dispatcher.waiting + self.invoker.waiting

    @property
    def slots(self) -> int:
        return self.pool.settings.max_rolling_batch_size if self.invoker.mode is Mode.ROLLING else self.invoker.slots

    @property
    def open_requests(self) -> int:
        return len(self.dispatcher.requests) + len(self.invoker.invocations)

    @property
    def drained(self) -> bool:
        return not (self.open_requests or self._held_open)

    def dispatch(self) -> None:
        self.invoker.dispatch()
        self.dispatcher.dispatch()

    def pause_timers(self, paused: bool) -> None:
        self.dispatcher.clock.pause(paused)

    def end_all(self, error: ServingError) -> None:
        for request in list(self.dispatcher.requests.values()):
            self.dispatcher.end(request, error)
        for invocation in list(self.invoker.invocations.values()):
            self.invoker.end(invocation, error)

    def on_worker_ready(self, worker: Worker) -> None:
        self.control_requests.replay(worker)

    def on_message(self, worker: Worker, message: Message) -> None:
        if not (worker.calls and self.invoker.handle(message)):
            self.dispatcher.handle(worker, message)

    def on_worker_exit(self, worker: Worker, fault: str | None) -> None:
        self.dispatcher.recover(worker)
        self.invoker.recover(worker, fault)
