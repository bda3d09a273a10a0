"""An answer from a handler, which may pass the request on to the rolling batcher."""

from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import Any

from rollserve_engine.protocol.invoke import Delegated, Reply
from rollserve_engine.schemas.rendering import Renderer, Verbatim, error_record

from ..errors import ClientLeft, GenerationFailed, InvalidInput, OutOfMemory, ServingError
from ..http.bounded_json import parse_json
from ..http.context import RequestContext
from ..http.streaming import ModelResponse
from ..routing.invoker import Invocation
from ..routing.router import Router
from .generation import GenerationResponse

Parser = Callable[[object], Renderer]


def _raw(headers: dict[str, str]) -> list[tuple[bytes, bytes]]:
    return [(name.encode(), value.encode()) for name, value in headers.items()]


def _as_error(reply: Reply) -> ServingError:
    theirs = reply.bad_request or (reply.status < 500 and reply.status != 424)
    kind = InvalidInput if theirs else OutOfMemory if reply.status == 507 else GenerationFailed
    return kind(reply.error or "")


def _declines_stream(document: Any) -> bool:
    asked = document.get("stream")
    return ((document.get("parameters") or {}).get("stream") if asked is None else asked) is False


class HandlerResponse(ModelResponse):
    def __init__(self, router: Router, invocation: Invocation, parse: Parser, context: RequestContext) -> None:
        super().__init__(context)
        self._router, self._invocation, self._parse = router, invocation, parse
        self._generation: GenerationResponse | None = None
        self._cancelled: ServingError | None = None

    def cancel(self, error: ServingError) -> None:
        self._cancelled = error
        self._router.invoker.end(self._invocation, error)
        if self._generation:
            self._generation.cancel(error)

    async def chunks(self) -> AsyncGenerator[bytes]:
        try:
            with self._router.held_open():
                first = await self._router.invoker.take(self._invocation)
                head = self._invocation.head
                assert head
                rest = (
                    (await self._delegate(head)).chunks() if isinstance(head, Delegated) else self._reply(head, first)
                )
            async with aclosing(rest):
                async for chunk in rest:
                    yield chunk
        finally:
            self.cancel(ClientLeft())

    async def _delegate(self, head: Delegated) -> GenerationResponse:
        document = await parse_json(head.body)
        renderer, origin = self._parse(document), None if self._invocation.call.strict else head.origin
        if self._cancelled:
            raise self._cancelled
        if origin:
            guess = renderer.content_type if renderer.streams else "application/json"
            renderer = Verbatim(
                renderer.request, head.headers.get("content-type", guess), not _declines_stream(document)
            )
        self._generation = generation = GenerationResponse(self._router, renderer, self.context, origin, admitted=True)
        self.raw_headers = list(dict(generation.raw_headers + _raw(head.headers)).items())
        self.streams = generation.streams
        return generation

    async def _reply(self, head: Reply, chunk: bytes) -> AsyncGenerator[bytes]:
        self.status_code, self.raw_headers, self.streams = head.status, _raw(head.headers), head.body is None
        if head.error is not None:
            if self._invocation.call.strict and head.status in (424, 507):
                raise _as_error(head)
            self.context.error = _as_error(head)
        yield head.body or chunk
        try:
            while self.streams and (more := await self._router.invoker.take(self._invocation)):
                yield (chunk := more)
        except ServingError as error:
            self.context.error = error
            content_type = head.headers.get("content-type", "")
            yield error_record(error.status, str(error), content_type, not chunk.endswith(b"\n")).encode(
                errors="replace"
            )
