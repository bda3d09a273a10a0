"""For `async def handle`."""

from collections.abc import AsyncIterable, AsyncIterator, Callable
from typing import Any

from rollserve_engine.handlers.djl.outputs import Output, create_non_stream_output, create_stream_chunk_output

__all__ = ["create_non_stream_output", "create_stream_chunk_output", "handle_streaming_response"]


async def handle_streaming_response(
    response: AsyncIterable[Any],
    stream_output_formatter: Callable[..., tuple[Any, ...]],
    accumulate_chunks: bool = False,
    **options: Any,
) -> AsyncIterator[Output]:
    """The formatter turns each chunk into its data and whether it is the last. It may also return the next history."""
    history: list[Any] = []
    async for chunk in response:
        extra = {"history": history} if accumulate_chunks else {}
        data, last, *own_history = stream_output_formatter(chunk, **options, **extra)
        if own_history:
            history = own_history[0]
        elif accumulate_chunks:
            history.append(data)
        yield create_stream_chunk_output(data, last)
        if last:
            return
