"""A closed-loop client for an OpenAI-style `/v1/completions`.

It shares its cores with the server, so while the clock runs it only stamps and keeps what the sockets deliver. Each
request has a connection of its own, whose closing marks the end, so that even HTTP can be parsed afterwards.
"""

import asyncio
import json
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from urllib.parse import SplitResult, urlsplit

import httptools
import uvloop

from benchmarks.errors import BenchmarkError
from benchmarks.traffic import Request, Trace

_REQUEST_SECONDS = 600

Arrival = tuple[float, bytes]


@dataclass
class _Exchange(asyncio.Protocol):
    message: bytes
    sent_at: float = 0.0
    arrivals: list[Arrival] = field(default_factory=list)
    closed: asyncio.Event = field(default_factory=asyncio.Event)

    def data_received(self, data: bytes) -> None:
        self.arrivals.append((time.perf_counter(), data))

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed.set()


class _Response:
    """The status and the pieces of the body, each with the time at which it came."""

    def __init__(self, arrivals: Iterable[Arrival]) -> None:
        self.body: list[Arrival] = []
        parser = httptools.HttpResponseParser(self)
        for arrived_at, received in arrivals:
            self._arrived_at = arrived_at
            parser.feed_data(received)
        self.status = parser.get_status_code()

    def on_body(self, body: bytes) -> None:
        self.body.append((self._arrived_at, body))


def generate_load(base_url: str, model: str, requests: Sequence[Request], clients: int) -> list[Trace]:
    """Each client sends the next request as soon as its last is answered. Traces are in the order of `requests`."""
    url = urlsplit(f"{base_url.rstrip('/')}/v1/completions")
    exchanges = [_Exchange(_encode(url, model, request)) for request in requests]
    try:
        uvloop.run(_run_clients(url, exchanges, clients))
        return [_trace(exchange) for exchange in exchanges]
    except (OSError, httptools.HttpParserError, json.JSONDecodeError) as error:
        raise BenchmarkError(f"a request to {url.geturl()} failed: {error!r}") from error


def _trace(exchange: _Exchange) -> Trace:
    if not exchange.arrivals:
        raise BenchmarkError("the server hung up without an answer")
    response = _Response(exchange.arrivals)
    if response.status != 200:
        text = b"".join(piece for _, piece in response.body).decode(errors="replace")
        raise BenchmarkError(f"the server answered {response.status}: {text}")
    return parse_stream(exchange.sent_at, response.body)


def parse_stream(sent_at: float, arrivals: Iterable[Arrival]) -> Trace:
    token_times, usage = [], None
    for arrived_at, data in _events(arrivals):
        if data == b"[DONE]":
            break
        chunk = json.loads(data)
        if "error" in chunk:
            raise BenchmarkError(f"the stream ended in an error: {chunk['error']}")
        if chunk.get("choices"):
            token_times.append(arrived_at)
        usage = chunk.get("usage") or usage
    if usage is None or not token_times:
        raise BenchmarkError("the stream ended without tokens or without usage")
    new_tokens = usage["completion_tokens"]
    # Some servers give the finish reason a chunk of its own, which is no token.
    return Trace(sent_at, token_times[:new_tokens], usage["prompt_tokens"], new_tokens)


def _events(arrivals: Iterable[Arrival]) -> Iterator[Arrival]:
    """Each event's data, with the time at which its last byte came."""
    unfinished = b""
    for arrived_at, received in arrivals:
        *lines, unfinished = (unfinished + received).split(b"\n")
        yield from ((arrived_at, line.removeprefix(b"data:").strip()) for line in lines if line.startswith(b"data:"))


def _encode(url: SplitResult, model: str, request: Request) -> bytes:
    fields = {
        "model": model,
        "prompt": request.prompt,
        "max_tokens": request.new_tokens,
        "temperature": 0,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    body = json.dumps(fields).encode()
    head = (
        f"POST {url.path} HTTP/1.1\r\nHost: {url.netloc}\r\nConnection: close\r\n"
        f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
    )
    return head.encode() + body


async def _run_clients(url: SplitResult, exchanges: Sequence[_Exchange], clients: int) -> None:
    waiting = iter(exchanges)

    async def client() -> None:
        for exchange in waiting:
            async with asyncio.timeout(_REQUEST_SECONDS):
                await _send(url, exchange)

    await asyncio.gather(*(client() for _ in range(clients)))


async def _send(url: SplitResult, exchange: _Exchange) -> None:
    secure = url.scheme == "https"
    exchange.sent_at = time.perf_counter()
    transport, _ = await asyncio.get_running_loop().create_connection(
        lambda: exchange, url.hostname or "", url.port or (443 if secure else 80), ssl=secure or None
    )
    try:
        transport.write(exchange.message)
        await exchange.closed.wait()
    finally:
        transport.close()
