"""Sends an answer to its client, each piece as soon as it is made."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator
from contextlib import aclosing

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ..errors import ClientLeft, ServingError
from .context import RequestContext

WRITTEN_AT_ONCE = 1 << 20


class ModelResponse(Response, ABC):
    """A request that a model is working on. Whoever holds one must send it, or run through `chunks`."""

    def __init__(self, context: RequestContext) -> None:
        self.context = context
        # These three are final once `chunks` has given its first.
        self.status_code, self.raw_headers, self.streams = 200, [], False

    @abstractmethod
    def cancel(self, error: ServingError) -> None: ...

    @abstractmethod
    def chunks(self) -> AsyncGenerator[bytes]:
        """At least one. Raises if the request fails before there is any output.

        After that, a failure is the last chunk, and `exchange.error` is set before it is given.
        """

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def watch_the_client() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            self.cancel(ClientLeft())

        watcher, started = asyncio.create_task(watch_the_client()), False
        try:
            async with aclosing(self.chunks()) as chunks:
                async for chunk in chunks:
                    # The status waits for the first chunk, so that every earlier failure gets a true one.
                    if not started:
                        started = True
                        await send({"type": "http.response.start", **self._head(chunk)})
                    for start in range(0, len(chunk), WRITTEN_AT_ONCE):
                        if start:
                            await asyncio.sleep(0)
                        piece = chunk[start : start + WRITTEN_AT_ONCE]
                        await send({"type": "http.response.body", "body": piece, "more_body": True})
            await send({"type": "http.response.body"})
        finally:
            watcher.cancel()

    def _head(self, first: bytes) -> dict[str, object]:
        # A proxy that buffers would turn a stream into one lump.
        extra = (b"x-accel-buffering", b"no") if self.streams else (b"content-length", b"%d" % len(first))
        return {
            "status": self.status_code,
            "headers": self.raw_headers + [extra] * (self.status_code not in (204, 304)),
        }
