"""Sends a generation to its client, each step's tokens as soon as they are made."""

import asyncio
import logging
from collections.abc import AsyncGenerator
from contextlib import aclosing
from functools import lru_cache
from urllib.parse import quote

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from rollserve_engine.schemas.rendering import Event, Renderer

from ..errors import ClientLeft, ServingError
from ..models.model import Model
from .envelope import Exchange

log = logging.getLogger("rollserve.http")

MOST_NAMED = 16
LONGEST_NAME = 64
LONG_PROMPTS = 200_000  # characters, which a reply may repeat


@lru_cache(maxsize=256)
def _warn_once(name: str) -> None:
    log.warning("The request field %r is not known and has no effect", name)


class Generation(Response):
    """A request that is in a model's queue. Whoever holds one must send it, or run through `chunks`."""

    def __init__(self, model: Model, renderer: Renderer, exchange: Exchange) -> None:
        self.renderer = renderer
        self.raw_headers = [(b"content-type", renderer.content_type.encode())]
        if ignored := [name[:LONGEST_NAME] for name in renderer.request.ignored[:MOST_NAMED]]:
            self.headers["x-ignored-fields"] = ", ".join(quote(name, errors="replace") for name in ignored)
            for name in ignored:
                _warn_once(name)
        exchange.model = model.title
        self._exchange, self._dispatcher = exchange, model.pool.dispatcher
        self._request = model.pool.submit(renderer.request)

    def cancel(self, error: ServingError) -> None:
        self._dispatcher.end(self._request, error)

    async def _render(self, events: list[tuple[int, Event]] | None) -> bytes:
        """The bytes for these events, or for the end. Those that can run to megabytes are made on a thread."""
        renderer, request = self.renderer, self.renderer.request

        def render() -> bytes:
            pieces = [renderer.feed(index, event) for index, event in events] if events else [renderer.end()]
            return "".join(pieces).encode()

        whole_texts = not events and not renderer.streams and request.outputs > 1
        return await asyncio.to_thread(render) if whole_texts or request.characters > LONG_PROMPTS else render()

    async def chunks(self) -> AsyncGenerator[bytes]:
        """Raises if the request fails before there is any output. After that, a failure is the last record."""
        renderer, started = self.renderer, False
        try:
            while events := await self._request.take_events():
                if chunk := await self._render(events):
                    started = True
                    yield chunk
            last = await self._render(None)
        except ServingError as error:
            if not started:
                raise
            self._exchange.error = error
            last = renderer.failure(error.status, str(error)).encode(errors="replace")
        finally:
            self.cancel(ClientLeft())
            self._exchange.tokens = renderer.token_count
        if last:
            yield last

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def watch_the_client() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            self.cancel(ClientLeft())

        watcher, started = asyncio.create_task(watch_the_client()), False
        try:
            async with aclosing(self.chunks()) as chunks:
                async for chunk in chunks:
                    # The status waits for the first token, so that every earlier failure gets a true one.
                    if not started:
                        started = True
                        # A proxy that buffers would turn the stream into one lump.
                        extra = (
                            (b"x-accel-buffering", b"no")
                            if self.renderer.streams
                            else (b"content-length", b"%d" % len(chunk))
                        )
                        await send(
                            {"type": "http.response.start", "status": 200, "headers": [*self.raw_headers, extra]}
                        )
                    await send({"type": "http.response.body", "body": chunk, "more_body": True})
            await send({"type": "http.response.body"})
        finally:
            watcher.cancel()
