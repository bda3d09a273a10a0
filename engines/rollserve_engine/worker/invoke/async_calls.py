"""Calls that overlap on one event loop, a request each."""

import asyncio
import inspect
import logging
from collections.abc import AsyncGenerator, AsyncIterable
from contextlib import aclosing
from functools import partial
from typing import Any, NoReturn

from ...handlers.djl.inputs import input_of
from ...handlers.djl.outputs import Output
from ...handlers.errors import HandlerError
from ...handlers.replies import ReplyStream, as_output, reply_of
from ...protocol.base import Message
from ...protocol.config import EngineConfig, HandlerConfig
from ...protocol.generate import Advanced
from ...protocol.invoke import Call, Invoke, ReplyEnd
from ..channel import Channel
from .calls import END, Calls, FlowControl, traceback_if_stuck

log = logging.getLogger(__name__)


class CallTimedOut(HandlerError):
    status = 504


async def _items(source: Any) -> AsyncGenerator[Any]:
    """Closing this closes the source."""
    try:
        if isinstance(source, AsyncIterable):
            async for item in source:
                yield item
        else:
            for item in source:
                yield item
    finally:
        if hasattr(source, "aclose"):
            await source.aclose()
        elif hasattr(source, "close"):
            source.close()


class AsyncCalls(Calls):
    def __init__(self, channel: Channel, config: EngineConfig, handling: HandlerConfig) -> None:
        super().__init__(channel, config, handling)
        self._loop = self._runner.get_loop()
        self._tasks: set[asyncio.Task[None]] = set()
        self._streaming: dict[int, asyncio.Task[None]] = {}

    def _enqueue(self, invoke: Invoke) -> None:
        for call in invoke.calls:
            self._loop.call_soon_threadsafe(self._start, call)

    def _start(self, call: Call) -> None:
        self._tasks.add(task := self._loop.create_task(self._serve(call)))
        task.add_done_callback(self._tasks.discard)

    def _cancel(self, call_id: int, flow: FlowControl) -> None:
        """A call is left to finish, since it may have side effects; a stream is closed wherever it waits."""
        super()._cancel(call_id, flow)
        if self._config.ranks == 1:
            self._loop.call_soon_threadsafe(lambda: call_id in self._streaming and self._streaming[call_id].cancel())

    def run(self) -> NoReturn:
        self._loop.run_until_complete(self._heartbeat())

    async def _heartbeat(self) -> NoReturn:
        while True:
            self._send([])
            self._apply_threads()
            with traceback_if_stuck(self.handling.call_timeout):
                await asyncio.sleep(self._config.heartbeat)

    async def _serve(self, call: Call) -> None:
        try:
            output = await self._call(call)
            ending = reply_of(call.id, output) if output.stream_content is None else await self._stream(call.id, output)
        except Exception as error:
            ending = reply_of(call.id, output := self._failure(error))
        del self._flows[call.id]
        self._send([ending])
        self._finalize(output)

    async def _call(self, call: Call) -> Output:
        inputs, limit = input_of([call]), self.handling.call_timeout
        try:
            async with asyncio.timeout(limit) as timer:
                result = self.entry.function_for(inputs)(inputs)
                return as_output(await result if inspect.isawaitable(result) else result)
        except TimeoutError as error:
            if not timer.expired():
                raise
            log.error("The handler was waiting here", exc_info=error.__cause__)
            raise CallTimedOut(f"the handler did not return within {limit:g} s (option.predict_timeout)") from None
        except asyncio.CancelledError as error:
            raise RuntimeError("the handler was cancelled by its own code") from error

    async def _stream(self, call_id: int, output: Output) -> Message:
        """Gives the last message."""
        flow, streamer = self._flows[call_id], ReplyStream(call_id, output)
        changed = asyncio.Event()
        flow.changed = partial(self._loop.call_soon_threadsafe, changed.set)
        self._send([Advanced(call_id)])
        if task := asyncio.current_task():
            self._streaming[call_id] = task
        try:
            async with aclosing(_items(output.stream_content)) as items:
                while not (flow.cancelled and self._config.ranks == 1):
                    item = await anext(items, END)
                    messages = streamer.end() if item is END else streamer.push(item)
                    ending = messages.pop() if streamer.done else None
                    self._send_chunks(call_id, messages)
                    if ending:
                        return ending
                    await asyncio.sleep(0)
                    while flow.window_full:
                        await changed.wait()
                        changed.clear()
        except asyncio.CancelledError:
            pass
        except Exception as error:
            return self._stream_failure(call_id, error)
        finally:
            del self._streaming[call_id]
        return ReplyEnd(call_id, "the stream was cancelled")
