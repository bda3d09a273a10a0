"""A closed-loop client for an OpenAI-style `/v1/completions`.

It shares its cores with the server, so while the clock runs it only stamps and keeps bytes. Parsing comes after.
"""

import asyncio
import json
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import aiohttp

from benchmarks.errors import BenchmarkError
from benchmarks.traffic import Request, Trace

_REQUEST_SECONDS = 600

Arrival = tuple[float, bytes]


@dataclass
class _Exchange:
    body: bytes
    sent_at: float = 0.0
    arrivals: list[Arrival] = field(default_factory=list)


def generate_load(base_url: str, model: str, requests: Sequence[Request], clients: int) -> list[Trace]:
    """Each client sends the next request as soon as its last is answered. Traces are in the order of `requests`."""
    exchanges = [_Exchange(_encode(model, request)) for request in requests]
    url = f"{base_url}/v1/completions"
    try:
        asyncio.run(_run_clients(url, exchanges, clients))
    except (aiohttp.ClientError, TimeoutError) as error:
        raise BenchmarkError(f"a request to {url} failed: {error!r}") from error
    return [parse_stream(exchange.sent_at, exchange.arrivals) for exchange in exchanges]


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


def _encode(model: str, request: Request) -> bytes:
    body = {
        "model": model,
        "prompt": request.prompt,
        "max_tokens": request.new_tokens,
        "temperature": 0,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    return json.dumps(body).encode()


async def _run_clients(url: str, exchanges: Sequence[_Exchange], clients: int) -> None:
    waiting = iter(exchanges)

    async def client(session: aiohttp.ClientSession) -> None:
        for exchange in waiting:
            await _send(session, url, exchange)

    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=clients),
        timeout=aiohttp.ClientTimeout(total=None),
        headers={"Content-Type": "application/json"},
    ) as session:
        await asyncio.gather(*(client(session) for _ in range(clients)))


async def _send(session: aiohttp.ClientSession, url: str, exchange: _Exchange) -> None:
    exchange.sent_at = time.perf_counter()
    # One deadline for the whole request: a read timeout would set a new timer for every token.
    async with asyncio.timeout(_REQUEST_SECONDS), session.post(url, data=exchange.body) as response:
        if response.status != 200:
            raise BenchmarkError(f"{url} answered {response.status}: {await response.text()}")
        while received := await response.content.readany():
            exchange.arrivals.append((time.perf_counter(), received))
