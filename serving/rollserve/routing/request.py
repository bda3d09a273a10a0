"""A generation request inside the front end, and its jobs: one for each text."""

import asyncio
import time
from dataclasses import dataclass, field
from itertools import count

from rollserve_engine.protocol.generate import Generate, PromptImage
from rollserve_engine.protocol.invoke import Call
from rollserve_engine.protocol.sampling_params import SamplingParams
from rollserve_engine.schemas.rendering import Event
from rollserve_engine.schemas.request import GenerationRequest

from ..config.settings.model import ModelSettings
from ..errors import QueueFull, ServingError
from ..replicas.worker import Worker
from ..timers import Deadline
from .client import SERVER, Client
from .fair_queue import Ticket

ids = count(1)  # of requests, jobs and calls alike: a worker is told of each by its id alone


def check_queue_size(waiting: int, settings: ModelSettings, unit: str = "request(s)") -> None:
    """`waiting` counts the newcomer too."""
    if waiting > settings.job_queue_size:
        raise QueueFull(f"the queue is full: at most {settings.job_queue_size} {unit} may wait (job_queue_size)")


def displaced(settings: ModelSettings) -> QueueFull:
    size = settings.job_queue_size
    return QueueFull(f"the queue is full, and this client holds the most of its {size} places (job_queue_size)")


@dataclass
class RequestStats:
    """How a request went, over all its texts. Times are by the monotonic clock."""

    first_scheduled: float | None = None
    first_token: float | None = None
    ended: float | None = None
    resumptions: int = 0
    finish_reasons: list[str] = field(default_factory=list)


@dataclass(eq=False)
class Request:
    """A generation request. It ends exactly once: with its last token, or with one error."""

    id: int
    generation: GenerationRequest
    formatter_call: Call | None = None  # given when the user's output formatter is to see the tokens
    client: Client = SERVER
    ticket: Ticket = field(init=False)
    started: bool = False  # one of its jobs has had a slot
    queue_timer: Deadline = field(init=False)  # for a worker to tokenize it
    worker: Worker | None = None  # the one that is tokenizing it
    crashes: int = 0
    jobs: set["Job"] = field(default_factory=set)
    arrived: float = field(default_factory=time.monotonic)
    stats: RequestStats = field(default_factory=RequestStats)
    events: list[tuple[int, Event]] = field(default_factory=list)
    images: list[PromptImage] = field(default_factory=list)  # with their places in the prompt
    ended: bool = False
    error: ServingError | None = None
    _reader: asyncio.Future[None] | None = None

    def wake(self) -> None:
        if self._reader and not self._reader.done():
            self._reader.set_result(None)

    async def take_events(self) -> list[tuple[int, Event]]:
        """The events since the last call, each with its text's index. At the end: none, or the error is raised."""
        while not self.events and not self.ended:
            self._reader = asyncio.get_running_loop().create_future()
            await self._reader
        if self.error and not self.events:
            raise self.error
        events, self.events = self.events, []
        return events


@dataclass(eq=False)
class Job:
    """Holds all that another worker needs to carry on where one has died."""

    id: int
    request: Request
    index: int
    prompt_ids: list[int]
    parameters: SamplingParams
    ticket: Ticket = field(init=False)
    counted: int = 0  # of the generated tokens, those that its client was charged for
    queue_timer: Deadline = field(init=False)
    read_timer: Deadline = field(init=False)
    generated: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)  # kept only for an output formatter
    cached_tokens: int = 0  # likewise
    worker: Worker | None = None
    running: bool = False
    crashes: int = 0  # of its workers, since its last token
    first_scheduled: float | None = None
    first_token: float = 0.0

    def as_message(self) -> Generate:
        replay = self.generated, self.request.formatter_call, self.logprobs
        message = Generate(self.id, self.prompt_ids, self.parameters, *replay, self.request.images, self.cached_tokens)
        message.client, message.priority = self.ticket.share.id, self.ticket.priority
        return message
