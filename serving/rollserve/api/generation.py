"""An answer from the rolling batcher."""

import asyncio
import logging
from collections.abc import AsyncGenerator
from functools import lru_cache
from urllib.parse import quote

from rollserve_engine.protocol.invoke import Call
from rollserve_engine.schemas.rendering import Event, Renderer

from ..errors import ClientLeft, ServingError
from ..http.context import RequestContext
from ..http.streaming import ModelResponse
from ..routing.router import Router

log = logging.getLogger("rollserve.http")

MAX_NAMED = 16
LONGEST_NAME = 64
LONG_PROMPTS = 200_000  # characters, which a reply may repeat


@lru_cache(maxsize=256)
def _warn_once(name: str) -> None:
    log.warning("The request field %r is not known and has no effect", name)


class GenerationResponse(ModelResponse):
    def __init__(
        self,
        router: Router,
        renderer: Renderer,
        context: RequestContext,
        origin: Call | None = None,
        *,
        admitted: bool = False,
    ) -> None:
        super().__init__(context)
        self._renderer, self.streams = renderer, renderer.streams
        self.raw_headers = [(b"content-type", renderer.content_type.encode())]
        if ignored := [name[:LONGEST_NAME] for name in renderer.request.ignored[:MAX_NAMED]]:
            self.headers["x-ignored-fields"] = ", ".join(quote(name, errors="replace") for name in ignored)
            for name in ignored:
                _warn_once(name)
        self._dispatcher = router.dispatcher
        self._request = router.submit(renderer.request, origin, admitted=admitted)

    def cancel(self, error: ServingError) -> None:
        self._dispatcher.end(self._request, error)

    async def _render(self, events: list[tuple[int, Event]] | None) -> bytes:
        """The bytes for these events, or for the end. Those that can run to megabytes are made on a thread."""
        renderer, request = self._renderer, self._renderer.request

        def render() -> bytes:
            pieces = [renderer.feed(index, event) for index, event in events] if events else [renderer.end()]
            return "".join(pieces).encode()

        whole_texts = not events and not renderer.streams and request.outputs > 1
        return await asyncio.to_thread(render) if whole_texts or request.characters > LONG_PROMPTS else render()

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
            self.context.tokens = renderer.token_count
        if last or not started:
            yield last
