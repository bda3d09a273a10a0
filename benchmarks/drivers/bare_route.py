"""A Starlette route with no worker, which answers every request with the lines of one recorded stream.

Arguments: the file that holds the stream, and the port.
"""

import asyncio
import sys
from collections.abc import AsyncIterator
from pathlib import Path

import uvicorn
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route


def build(events: list[bytes]) -> Starlette:
    async def lines() -> AsyncIterator[bytes]:
        for event in events:
            yield event
            await asyncio.sleep(0)  # The streams take turns, a line each, as they do in a batch.

    async def complete(request: Request) -> Response:
        await request.json()
        return StreamingResponse(lines(), media_type="text/event-stream")

    async def ping(_request: Request) -> Response:
        return Response()

    return Starlette(routes=[Route("/v1/completions", complete, methods=["POST"]), Route("/ping", ping)])


if __name__ == "__main__":
    recorded = [event + b"\n\n" for event in Path(sys.argv[1]).read_bytes().split(b"\n\n") if event]
    uvicorn.run(
        build(recorded),
        host="127.0.0.1",
        port=int(sys.argv[2]),
        loop="uvloop",
        http="httptools",
        access_log=False,
        server_header=False,
        proxy_headers=False,
    )
