"""A model's response: the engine's events, rendered, or a handler's reply."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from dataclasses import replace
from functools import lru_cache
from typing import Any
from urllib.parse import quote

from rollserve_engine.protocol.invoke import Call, Delegated, Reply
from rollserve_engine.schemas.rendering import Event, Renderer, error_record

from ..errors import ClientLeft, GenerationFailed, InvalidInput, OutOfMemory, ServingError
from ..http.body import Body
from ..http.bounded_json import parse_json
from ..http.context import RequestContext
from ..http.responses import ModelResponse
from ..routing.client import Client
from ..routing.invoker import Invocation
from ..routing.router import Router
from .formatters import formatted_reply, parse_reformatted

log = logging.getLogger("rollserve.http")

MAX_IGNORED_FIELDS = 16
MAX_NAME_LENGTH = 64
LONG_PROMPTS = 200_000  # characters, which a response may echo
MANY_SCORES = 256  # tokens, each of which a response may list with its log-probabilities

Parser = Callable[[object], Renderer]  # from a body's JSON to the renderer, which holds the `GenerationRequest`
AsyncParser = Callable[[object, int], Awaitable[Renderer]]  # also takes the body's size


@lru_cache(maxsize=256)
def _warn_once(name: str) -> None:
    log.warning("The request field %r is not known and has no effect", name)


class GenerationResponse(ModelResponse):
    def __init__(
        self,
        router: Router,
        renderer: Renderer,
        context: RequestContext,
        formatter_call: Call | None = None,
        *,
        client: Client,
        allow_while_draining: bool = False,
    ) -> None:
        super().__init__(context)
        self._renderer, self.streams = renderer, renderer.streams
        self.raw_headers = [(b"content-type", renderer.content_type.encode())]
        if ignored := [name[:MAX_NAME_LENGTH] for name in renderer.request.ignored[:MAX_IGNORED_FIELDS]]:
            self.headers["x-ignored-fields"] = ", ".join(quote(name, errors="replace") for name in ignored)
            for name in ignored:
                _warn_once(name)
        request = renderer.request
        self._echoes_much = request.characters > (MANY_SCORES if request.parameters.score_prompt else LONG_PROMPTS)
        self._dispatcher = router.dispatcher
        self._request = router.submit(
            renderer.request, formatter_call, client=client, allow_while_draining=allow_while_draining
        )
        if not request.only_tokenize:
            context.generation, context.is_tokenized = self._request, True

    def cancel(self, error: ServingError) -> None:
        self._dispatcher.end(self._request, error)
        self.release()

    async def _render(self, events: list[tuple[int, Event]] | None) -> bytes:
        """The bytes for these events, or for the end. Those that can run to megabytes are made on a thread."""
        renderer, request = self._renderer, self._renderer.request

        def render() -> bytes:
            pieces = [renderer.feed(index, event) for index, event in events] if events else [renderer.end()]
            return "".join(pieces).encode()

        # The last line of DJL's stream repeats the alternatives of all its tokens.
        ends = not events or (request.parameters.alternatives and getattr(events[-1][1], "finish_reason", None))
        is_long = self._echoes_much or (ends and renderer.token_count > MANY_SCORES)
        whole_texts = not events and not renderer.streams and request.outputs > 1
        return await asyncio.to_thread(render) if is_long or whole_texts else render()

    async def chunks(self) -> AsyncGenerator[bytes]:
        renderer, started = self._renderer, False
        try:
            while events := await self._request.take_events():
                if chunk := await self._render(events):
                    started = True
                    yield chunk
            last = await self._render(None)
        except ServingError as error:
            if not started:
                raise
            self.context.error = error
            last = renderer.failure(error.status, str(error)).encode(errors="replace")
        finally:
            self.cancel(ClientLeft())
            self.context.tokens, self.context.cached_tokens = renderer.token_count, renderer.cached_tokens
        if last or not started:
            yield last


def _raw(headers: dict[str, str]) -> list[tuple[bytes, bytes]]:
    return [(name.encode(), value.encode()) for name, value in headers.items()]


def _as_error(reply: Reply) -> ServingError:
    client_error = reply.bad_request or (reply.status < 500 and reply.status != 424)
    kind = InvalidInput if client_error else OutOfMemory if reply.status == 507 else GenerationFailed
    return kind(reply.error or "")


class HandlerResponse(ModelResponse):
    """The handler replies itself, or delegates the request to the engine."""

    def __init__(
        self, router: Router, invocation: Invocation, parse: AsyncParser, context: RequestContext, body: Body
    ) -> None:
        super().__init__(context)
        self._router, self._invocation, self._parse, self._asked = router, invocation, parse, body
        self._generation: GenerationResponse | None = None
        self._cancelled: ServingError | None = None

    def cancel(self, error: ServingError) -> None:
        self._cancelled = error
        self._router.invoker.end(self._invocation, error)
        if self._generation:
            self._generation.cancel(error)
        self.release()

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
        def parse(document: object) -> Awaitable[Renderer]:
            return self._parse(document, len(head.body))

        document: Any = await parse_json(head.body)
        strict, formatter_call = self._invocation.call.strict, head.origin
        if strict and head.reformatted:
            renderer, document = await parse_reformatted(parse, await self._asked.document(), document)
        else:
            renderer = await parse(document)
        if self._cancelled:
            raise self._cancelled
        if renderer.request.only_tokenize:  # There will be no output to format.
            formatter_call = None
        if formatter_call:
            renderer, reply_format = formatted_reply(
                renderer, document, head.headers.get("content-type"), strict=strict, formats_openai=head.formats_openai
            )
            formatter_call = replace(formatter_call, reply_format=reply_format)
        self._generation = generation = GenerationResponse(
            self._router,
            renderer,
            self.context,
            formatter_call,
            client=self._invocation.client,
            allow_while_draining=True,
        )
        self.raw_headers = list(dict(generation.raw_headers + _raw(head.headers)).items())
        self.streams = generation.streams
        return generation

    async def _reply(self, head: Reply, chunk: bytes) -> AsyncGenerator[bytes]:
        self.status_code, self.raw_headers, self.streams = head.status, _raw(head.headers), head.body is None
        self.context.is_tokenized = bool(head.prompt_tokens)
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
            record = error_record(error.status, str(error), content_type, not chunk.endswith(b"\n"))
            yield record.encode(errors="replace")
