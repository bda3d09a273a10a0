"""A closed-loop load on OpenAI's completion routes.

This is a raw asyncio protocol, and not `HttpClient`, for one reason: it may share its cores with the server, so what it
spends on a token lowers the figure that it measures. While the clock runs it only keeps what the sockets deliver,
with the time, and it parses the JSON afterwards. Each request has a connection of its own.
"""

import asyncio
import gc
import json
import time
from collections.abc import Coroutine, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import httptools
import uvloop

from .chunks import CUT_OFF, DONE, NO_STREAM, StreamChunk, read_chunk
from .endpoint import Endpoint
from .http import ClientError
from .stats import Trace
from .workloads import BenchRequest

EXACT_LENGTH = {"ignore_eos": True}
WITH_USAGE = {"stream_options": {"include_usage": True}}
GREEDY = {"temperature": 0, **EXACT_LENGTH, **WITH_USAGE}

Arrival = tuple[float, bytes]


@dataclass(frozen=True)
class BenchTarget:
    endpoint: Endpoint
    model: str
    fields: Mapping[str, Any] = field(default_factory=lambda: GREEDY)
    chat: bool = False
    timeout: float = 600
    """For a whole request, in seconds."""

    @property
    def path(self) -> str:
        return self.endpoint.prefix + ("/chat/completions" if self.chat else "/completions")

    def document(self, request: BenchRequest) -> dict[str, Any]:
        text = {"messages": [{"role": "user", "content": request.prompt}]} if self.chat else {"prompt": request.prompt}
        return {"model": self.model, **text, "max_tokens": request.new_tokens, "stream": True, **self.fields}


class TimedRequest(asyncio.Protocol):
    """One request, and the pieces of its answer's body, each with the time at which it came."""

    def __init__(self, target: BenchTarget, request: BenchRequest) -> None:
        self._target = target
        body = json.dumps(target.document(request)).encode()
        headers = {**target.endpoint.headers, "Connection": "close", "Content-Length": len(body)}
        head = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        self._message = f"POST {target.path} HTTP/1.1\r\n{head}\r\n".encode() + body
        self._parser = httptools.HttpResponseParser(self)
        self._ended = asyncio.Event()
        self._error: ClientError | None = None
        self._status: int | None = None
        self.sent_at = self.ended_at = self._received_at = 0.0
        self.arrivals: list[Arrival] = []

    async def run(self) -> None:
        endpoint, loop = self._target.endpoint, asyncio.get_running_loop()
        self.sent_at = time.perf_counter()
        try:
            async with asyncio.timeout(self._target.timeout):
                transport, _ = await loop.create_connection(
                    lambda: self, endpoint.host, endpoint.port, ssl=endpoint.tls
                )
                try:
                    transport.write(self._message)
                    await self._ended.wait()
                finally:
                    transport.abort()
        except TimeoutError:
            self._error = ClientError(f"the answer took more than {self._target.timeout:g} s")
        except OSError as error:
            self._error = endpoint.connect_error(error)
        self.ended_at = time.perf_counter()

    def data_received(self, data: bytes) -> None:
        self._received_at = time.perf_counter()
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self._error = ClientError("the answer was not HTTP")
            self._ended.set()

    def on_headers_complete(self) -> None:
        self._status = self._parser.get_status_code()

    def on_body(self, body: bytes) -> None:
        self.arrivals.append((self._received_at, body))

    def on_message_complete(self) -> None:
        if self._parser.get_status_code() >= 200:
            self._ended.set()

    def connection_lost(self, exc: Exception | None) -> None:
        self._ended.set()

    def trace(self) -> Trace:
        """Raises if the request failed."""
        if self._error:
            raise self._error
        if self._status is None:
            raise ClientError("the server hung up without an answer")
        if self._status != 200:
            raise self._target.endpoint.status_error(self._status, b"".join(piece for _, piece in self.arrivals))
        return parse_stream(self.sent_at, self.arrivals, self._target.endpoint)


class BenchOutcome(NamedTuple):
    traces: list[Trace]
    """In the order of the requests."""
    failures: list[ClientError]
    seconds: float


def generate_load(target: BenchTarget, requests: Sequence[BenchRequest], clients: int) -> BenchOutcome:
    """Each client sends the next request as soon as its last has ended."""
    timed_requests = [TimedRequest(target, request) for request in requests]
    waiting = iter(timed_requests)

    async def client() -> None:
        for timed in waiting:
            await timed.run()

    async def all_clients() -> None:
        await asyncio.gather(*(client() for _ in range(clients)))

    run_timed(all_clients())
    outcome = BenchOutcome([], [], max(timed.ended_at for timed in timed_requests) - timed_requests[0].sent_at)
    for timed in timed_requests:
        try:
            outcome.traces.append(timed.trace())
        except ClientError as error:
            outcome.failures.append(error)
    return outcome


def run_timed(work: Coroutine[Any, Any, None]) -> None:
    """Without the garbage collector, whose pauses would show as the server's."""
    gc.disable()
    try:
        uvloop.run(work)
    finally:
        gc.enable()


def parse_stream(sent_at: float, arrivals: Iterable[Arrival], endpoint: Endpoint) -> Trace:
    output: list[tuple[float, StreamChunk]] = []
    usage, ended = None, False
    for arrived_at, line in _lines(arrivals):
        if chunk := read_chunk(line, endpoint):
            usage, ended = chunk.usage or usage, ended or chunk is DONE or bool(chunk.finish_reason)
            output += [(arrived_at, chunk)] * chunk.has_choice
    if output and not ended:
        raise ClientError(CUT_OFF)
    # A token may have no text. But some servers also give the role and the finish reason a chunk each.
    tokens = usage[1] if usage else None
    if output and len(output) != tokens and output[0][1].is_empty and output[0][1].names_role:
        del output[0]
    if output and len(output) != tokens and output[-1][1].is_empty and output[-1][1].finish_reason:
        del output[-1]
    if not output:
        raise ClientError(NO_STREAM)
    return Trace(sent_at, [arrived_at for arrived_at, _ in output], *(usage or (None, len(output))))


def _lines(arrivals: Iterable[Arrival]) -> Iterator[Arrival]:
    """Each with the time at which its last byte came."""
    unfinished = b""
    for arrived_at, received in arrivals:
        *lines, unfinished = (unfinished + received).split(b"\n")
        yield from ((arrived_at, line) for line in lines)
