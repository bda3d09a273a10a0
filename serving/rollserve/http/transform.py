"""JSON Lines in, one result for each line out, in order: SageMaker's batch transform, and `rollserve batch`."""

import asyncio
import io
import json
import re
from collections import deque
from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing
from dataclasses import replace
from typing import NamedTuple

from rollserve_engine.schemas.rendering import json_line
from rollserve_engine.schemas.request import InvalidRequest

from ..errors import InvalidInput, QueueFull, QueueTimeout, ServingError
from ..models.model import Model
from .body import Body
from .bounded_json import parse_json
from .envelope import Exchange
from .streaming import Answer
from .submission import Submission, submit

LINE_TYPES = ("application/jsonlines", "application/x-jsonlines", "application/jsonl", "application/x-ndjson")
ONE_OBJECT = re.compile(rb"\s*(\xef\xbb\xbf)?\{[^\n]*\}\s*(\n|$)")
ASKS_TO_STREAM = re.compile(rb'"stream"\s*:\s*true')
FULL_QUEUE_PAUSE = 0.1
# Results wait for the slowest one before them, and the batch must stay full meanwhile.
LOOK_AHEAD = 16


class Result(NamedTuple):
    line: bytes
    error: ServingError | None = None
    tokens: int = 0


def is_transform(body: Body, in_batch_job: bool, own_handler: bool) -> bool:
    """Outside a batch job a user's handler gets its lines whole, and a lone request may ask for a stream."""
    if in_batch_job:
        return body.media_type in LINE_TYPES or (
            body.media_type == "application/json" and bool(ONE_OBJECT.match(body.data))
        )
    if body.media_type not in LINE_TYPES or own_handler:
        return False
    return b"\n" in body.data.strip() or not ASKS_TO_STREAM.search(body.data)


def _one_line(data: bytes) -> bytes:
    """A handler's reply may be indented, or no JSON at all."""
    text = data.decode(errors="replace")
    try:
        return json_line(json.loads(text)).encode(errors="replace")
    except (ValueError, RecursionError):
        return json_line(text).encode()


async def _answer(model: Model, submission: Submission, line: bytes) -> Result:
    exchange = Exchange(submission.exchange.id)
    try:
        document = await parse_json(line)
        if isinstance(document, dict) and not (await model.blueprint()).plan.has_own_handler:
            line = json.dumps(document | {"stream": False}).encode()
        one = replace(submission, body=Body(line), exchange=exchange)
        while True:
            try:
                answer = await submit(model, one)
                async with aclosing(answer.chunks()) as chunks:
                    data = b"".join([chunk async for chunk in chunks])
                break
            except (QueueFull, QueueTimeout):  # Nobody is waiting for this line in particular.
                await asyncio.sleep(FULL_QUEUE_PAUSE)
        if exchange.error and answer.streams:
            raise exchange.error
        return Result(_one_line(data), exchange.error, exchange.tokens)
    except (ServingError, InvalidRequest) as raised:
        error = raised if isinstance(raised, ServingError) else InvalidInput(str(raised))
        return Result(json_line({"code": error.status, "error": str(error)}).encode(errors="replace"), error)


def concurrency(model: Model) -> int:
    """Enough to keep every batch full, and few enough that none waits long for its slot."""
    slots = max(model.settings.max_rolling_batch_size if model.pool.batches else 1, model.pool.invoker.slots)
    return 2 * slots * sum(group.most for group in model.pool.groups)


async def answer_lines(model: Model, submission: Submission, lines: Iterable[bytes]) -> AsyncGenerator[Result]:
    await model.blueprint()
    at_once = concurrency(model)
    gate, pending = asyncio.Semaphore(at_once), deque[asyncio.Task[Result]]()

    async def answer(line: bytes) -> Result:
        async with gate:
            return await _answer(model, submission, line)

    try:
        for line in lines:
            pending.append(asyncio.create_task(answer(line)))
            if len(pending) >= LOOK_AHEAD * at_once:
                yield await pending[0]
                pending.popleft()
        while pending:
            yield await pending[0]
            pending.popleft()
    finally:
        for task in pending:
            task.cancel()


class Transform(Answer):
    def __init__(self, model: Model, submission: Submission) -> None:
        super().__init__(submission.exchange)
        self.raw_headers, self.streams = [(b"content-type", b"application/jsonlines")], True
        self.exchange.model = model.title
        lines = (line for line in io.BytesIO(submission.body.data) if not line.isspace())
        properties = submission.properties | {"accept": "application/json"}
        self._results = answer_lines(model, replace(submission, properties=properties), lines)
        self._next: asyncio.Future[Result | None] | None = None
        self._cancelled: ServingError | None = None

    def cancel(self, error: ServingError) -> None:
        self._cancelled = error
        if self._next:
            self._next.cancel()

    async def chunks(self) -> AsyncGenerator[bytes]:
        started = False
        async with aclosing(self._results):
            while not self._cancelled:
                self._next = asyncio.ensure_future(anext(self._results, None))
                await asyncio.wait([self._next])
                if self._cancelled or (result := self._next.result()) is None:
                    break
                started = True
                self.exchange.tokens += result.tokens
                yield result.line
        if self._cancelled:
            raise self._cancelled
        if not started:
            yield b""
