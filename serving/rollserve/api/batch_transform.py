"""JSON Lines in, one result for each line out, in order: SageMaker's batch transform, and `rollserve batch`."""

import asyncio
import base64
import codecs
import io
import json
import re
from collections import deque
from collections.abc import AsyncGenerator, Iterable, Iterator
from contextlib import aclosing, suppress
from dataclasses import replace
from typing import Any, NamedTuple

from rollserve_engine.schemas.rendering import json_line
from rollserve_engine.schemas.request import InvalidRequest
from rollserve_engine.schemas.sniffing import encoding_of

from ..errors import InvalidInput, QueueFull, QueueTimeout, ServingError
from ..http.body import JSON, Body
from ..http.bounded_json import INLINE_BYTES, decode_text, parse_json
from ..http.context import RequestContext
from ..http.streaming import ModelResponse
from ..models.model import Model
from .submission import Submission, submit

LINE_TYPES = ("application/jsonlines", "application/x-jsonlines", "application/jsonl", "application/x-ndjson")
ASKS_TO_STREAM = re.compile(rb'"stream"\s*:\s*true')
FULL_QUEUE_PAUSE = 0.1
# Results wait for the slowest one before them, and the batch must stay full meanwhile.
LOOK_AHEAD = 16


class LineResult(NamedTuple):
    line: bytes
    error: ServingError | None = None
    tokens: int = 0


def _as_utf8(data: bytes) -> bytes:
    encoding = encoding_of(data, None)
    return data.removeprefix(codecs.BOM_UTF8) if encoding.startswith("utf-8") else decode_text(data).encode()


def _begins_with_whole_line(data: bytes) -> bool:
    """Anything else is one document over several lines, unless it is so long that only lines are likely."""
    first = next(_lines_of(data), b"")
    try:
        return len(first) > INLINE_BYTES or isinstance(json.loads(first), dict)
    except (ValueError, RecursionError):
        return False


def _lines_of(data: bytes) -> Iterator[bytes]:
    return (line for line in io.BytesIO(_as_utf8(data)) if not line.isspace())


def is_transform(body: Body, in_batch_job: bool, own_handler: bool) -> bool:
    """Outside a batch job a user's handler gets its lines whole, and a lone request may ask for a stream."""
    if in_batch_job:
        return body.media_type in LINE_TYPES or (body.media_type == JSON and _begins_with_whole_line(body.data))
    if body.media_type not in LINE_TYPES or own_handler:
        return False
    return b"\n" in body.data.strip() or not ASKS_TO_STREAM.search(body.data)


def _one_line(data: bytes, content_type: str) -> bytes:
    """A handler's reply may be indented, or text, or not even that."""
    try:
        text = data.decode()
    except UnicodeDecodeError:
        return json_line({"base64": base64.b64encode(data).decode()}).encode()
    if "json" in (content_type or "json"):
        with suppress(ValueError, RecursionError):
            return json_line(json.loads(text)).encode(errors="replace")
    return json_line(text).encode()


def _unstreamed(document: dict[str, Any]) -> bytes:
    if isinstance(parameters := document.get("parameters"), dict):
        parameters.pop("output_formatter", None)
    return json.dumps(document | {"stream": False}).encode()


def _failure(status: int, error: ServingError) -> LineResult:
    return LineResult(json_line({"code": status, "error": str(error)}).encode(errors="replace"), error)


async def _answer(model: Model, submission: Submission, line: bytes) -> LineResult:
    """Raises only if the model has stopped: that is no result of this line's."""
    context = RequestContext(submission.context.id)
    try:
        document = await parse_json(line)
        if isinstance(document, dict) and not (await model.spec()).plan.has_own_handler:
            line = _unstreamed(document)
        one = replace(submission, body=Body(line), context=context, admitted=True)
        while True:
            try:
                answer = await submit(model, one)
                async with aclosing(answer.chunks()) as chunks:
                    data = b"".join([chunk async for chunk in chunks])
                break
            except (QueueFull, QueueTimeout):  # Nobody is waiting for this line in particular.
                await asyncio.sleep(FULL_QUEUE_PAUSE)
        if context.error is None:
            content_type = dict(answer.raw_headers).get(b"content-type", b"").decode(errors="replace")
            return LineResult(_one_line(data, content_type), None, context.tokens)
        if answer.status_code >= 400:
            return _failure(answer.status_code, context.error)
        raise context.error
    except InvalidRequest as error:
        return _failure(InvalidInput.status, InvalidInput(str(error)))
    except ServingError as error:
        if model.pool.stopped:
            raise model.pool.failure or error from None
        return _failure(error.status, error)


def concurrency(model: Model) -> int:
    """Enough to keep every batch full, and few enough that none waits long for its slot."""
    return 2 * model.router.slots * sum(group.max_workers for group in model.pool.groups)


async def answer_lines(model: Model, submission: Submission, lines: Iterable[bytes]) -> AsyncGenerator[LineResult]:
    await model.spec()
    model.pool.admit()
    at_once = concurrency(model)
    gate, pending = asyncio.Semaphore(at_once), deque[asyncio.Task[LineResult]]()

    async def answer(line: bytes) -> LineResult:
        async with gate:
            return await _answer(model, submission, line)

    try:
        with model.router.held_open():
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
            if not task.cancel() and not task.cancelled():
                task.exception()  # It repeats the one that is on its way out.


class TransformResponse(ModelResponse):
    """If the model stops half-way the connection is cut, since a whole reply would be stored as a success."""

    def __init__(self, model: Model, submission: Submission) -> None:
        super().__init__(submission.context)
        self.raw_headers, self.streams = [(b"content-type", b"application/jsonlines")], True
        self.context.model = model.title
        lines = _lines_of(submission.body.data)
        properties = submission.properties | {"accept": "application/json"}
        self._results = answer_lines(model, replace(submission, properties=properties), lines)
        self._next: asyncio.Future[LineResult | None] | None = None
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
                self.context.tokens += result.tokens
                yield result.line
        if self._cancelled:
            raise self._cancelled
        if not started:
            yield b""
