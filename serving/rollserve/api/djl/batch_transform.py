"""JSON Lines in, one result for each line out, in order: SageMaker's batch transform, and `rollserve batch`."""

import asyncio
import base64
import io
import json
import re
from collections import deque
from collections.abc import AsyncGenerator, Iterable, Iterator
from contextlib import aclosing, suppress
from dataclasses import replace
from typing import Any, NamedTuple

from rollserve_engine.schemas.body import decode_text, read_lines
from rollserve_engine.schemas.rendering import json_line
from rollserve_engine.schemas.request import InvalidRequest

from ...errors import InvalidInput, QueueFull, QueueTimeout, ServingError, TooManyPrompts
from ...http.body import JSON, Body
from ...http.bounded_json import INLINE_BYTES, parse_json
from ...http.responses import ModelResponse
from ...models.model import Model
from ..inference import InferenceRequest
from .parsing import submit_any

LINE_TYPES = ("application/jsonlines", "application/x-jsonlines", "application/jsonl", "application/x-ndjson")
ASKS_TO_STREAM = re.compile(rb'"stream"\s*:\s*true')
FULL_QUEUE_PAUSE = 0.1
# Results wait for the slowest one before them, and the batch must stay full meanwhile.
LOOK_AHEAD = 16


class LineResult(NamedTuple):
    line: bytes
    error: ServingError | None = None
    tokens: int = 0
    prompt_tokens: int = 0


def _begins_with_whole_line(data: bytes) -> bool:
    """Tells JSON Lines from one indented document. A very long first line counts as whole, unparsed."""
    first = next(_lines_of(data), b"")
    try:
        return len(first) > INLINE_BYTES or isinstance(json.loads(first), dict)
    except (ValueError, RecursionError):
        return False


def _lines_of(data: bytes) -> Iterator[bytes]:
    if not json.detect_encoding(data).startswith("utf-8"):
        data = decode_text(data).encode()  # Broken UTF-16 is refused whole, before the response starts.
    return read_lines(io.BytesIO(data), newline="\n")


def is_transform(body: Body, in_batch_job: bool, own_handler: bool) -> bool:
    """Outside a batch job a user's handler gets its lines whole, and a lone request may ask for a stream."""
    if in_batch_job:
        return body.media_type in LINE_TYPES or (body.media_type == JSON and _begins_with_whole_line(body.data))
    if body.media_type not in LINE_TYPES or own_handler:
        return False
    return b"\n" in body.data.strip() or not ASKS_TO_STREAM.search(body.data)


def _one_line(data: bytes, content_type: str) -> bytes:
    """A handler's reply may be indented JSON, text or binary."""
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


async def _run_line(model: Model, inference: InferenceRequest, line: bytes) -> LineResult:
    """A failure becomes the line's result. Raises only if the model has stopped."""
    context = replace(inference.context, tokens=0, prompt_tokens=0, error=None)
    try:
        document = await parse_json(line)
        if isinstance(document, dict) and not (await model.spec()).plan.has_own_handler:
            line = _unstreamed(document)
        one = replace(inference, body=Body(line), context=context, allow_while_draining=True)
        while True:
            try:
                response = await submit_any(model, one)
                async with aclosing(response.chunks()) as chunks:
                    data = b"".join([chunk async for chunk in chunks])
                break
            except TooManyPrompts:
                raise
            except (QueueFull, QueueTimeout):  # A batch has no deadline, so it waits for room.
                if not model.pool.workers:  # A refused request starts none, and this one may need its slots.
                    await model.pool.any_worker()
                await asyncio.sleep(FULL_QUEUE_PAUSE)
        if context.error is None:
            content_type = dict(response.raw_headers).get(b"content-type", b"").decode(errors="replace")
            return LineResult(_one_line(data, content_type), None, context.tokens, context.prompt_tokens)
        if response.status_code >= 400:
            return _failure(response.status_code, context.error)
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


async def run_lines(model: Model, inference: InferenceRequest, lines: Iterable[bytes]) -> AsyncGenerator[LineResult]:
    await model.spec()
    model.pool.admit()
    limit = concurrency(model)
    semaphore, pending = asyncio.Semaphore(limit), deque[asyncio.Task[LineResult]]()

    async def run(line: bytes) -> LineResult:
        async with semaphore:
            return await _run_line(model, inference, line)

    try:
        with model.router.held_open():
            for line in lines:
                pending.append(asyncio.create_task(run(line)))
                if len(pending) >= LOOK_AHEAD * limit:
                    yield await pending[0]
                    pending.popleft()
            while pending:
                yield await pending[0]
                pending.popleft()
    finally:
        for task in pending:
            if not task.cancel() and not task.cancelled():
                task.exception()  # Marks it as retrieved: the same error is being raised already.


class TransformResponse(ModelResponse):
    """If the model stops half-way the connection is cut, since a whole reply would be stored as a success."""

    def __init__(self, model: Model, inference: InferenceRequest) -> None:
        super().__init__(inference.context)
        self.raw_headers, self.streams = [(b"content-type", b"application/jsonlines")], True
        self.context.model = model.title
        if self.context.account:  # Once it has begun, its lines wait for the key's limits.
            self.context.account.check()
        lines = _lines_of(inference.body.data)
        properties = inference.properties | {"accept": "application/json"}
        self._results = run_lines(model, replace(inference, properties=properties), lines)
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
                self.context.prompt_tokens += result.prompt_tokens
                yield result.line
        if self._cancelled:
            raise self._cancelled
        if not started:
            yield b""
