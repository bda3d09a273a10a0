"""JSON responses, and a model's response, whose chunks are sent as soon as they are made."""

import asyncio
import json
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from rollserve_engine.schemas.rendering import json_line

from ..errors import ClientLeft, ServingError
from .context import RequestContext

WRITE_SIZE = 1 << 20


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def json_response(document: Any, status: int = 200) -> Response:
    """Indented and without nulls, as DJL writes its own documents."""
    return Response(json.dumps(_without_nulls(document), indent=2) + "\n", status, media_type="application/json")


def compact_json_response(document: Any, status: int) -> Response:
    return Response(json_line(document), status, media_type="application/json")


class ModelResponse(Response, ABC):
    """The model is already at work on it, so its holder must send it, consume `chunks` or cancel it."""

    def __init__(self, context: RequestContext) -> None:
        self.context = context
        self.release: Callable[[], None] = lambda: None  # its place among its key's requests in flight
        # These three are final once `chunks` has given its first.
        self.status_code, self.raw_headers, self.streams = 200, [], False

    @abstractmethod
    def cancel(self, error: ServingError) -> None: ...

    @abstractmethod
    def chunks(self) -> AsyncGenerator[bytes]:
        """Yields at least one chunk. Raises if the request fails before there is any output.

        After that, a failure is the last chunk, and `context.error` is set before it is given.
        """

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def watch_disconnect() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            self.cancel(ClientLeft())

        watcher, started = asyncio.create_task(watch_disconnect()), False
        try:
            async with aclosing(self.chunks()) as chunks:
                async for chunk in chunks:
                    # The status waits for the first chunk, so that every earlier failure gets a true one.
                    if not started:
                        started = True
                        await send({"type": "http.response.start", **self._head(chunk)})
                    for start in range(0, len(chunk), WRITE_SIZE):
                        if start:
                            await asyncio.sleep(0)
                        piece = chunk[start : start + WRITE_SIZE]
                        await send({"type": "http.response.body", "body": piece, "more_body": True})
            await send({"type": "http.response.body"})
        finally:
            watcher.cancel()

    def _head(self, first: bytes) -> dict[str, object]:
        # A proxy that buffers would turn a stream into one lump.
        extra = (b"x-accel-buffering", b"no") if self.streams else (b"content-length", b"%d" % len(first))
        headers = self.raw_headers if self.status_code in (204, 304) else [*self.raw_headers, extra]
        return {"status": self.status_code, "headers": headers}
