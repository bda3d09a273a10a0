"""Makes a handler's calls, and sends what they return."""

import asyncio
import faulthandler
import inspect
import logging
import sys
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, NoReturn

from ...handlers import service
from ...handlers.context import DelegatedOutput
from ...handlers.djl.inputs import call_of, input_of
from ...handlers.djl.outputs import Output
from ...handlers.entry_point import EntryPoint
from ...handlers.errors import HandlerError, describe, failure_output, status_of
from ...handlers.output_formatting import takes_openai_reply
from ...handlers.replies import ReplyStream, as_output, headers_of, is_rolling_step, reply_of, split
from ...protocol.base import Message
from ...protocol.config import EngineConfig, HandlerConfig
from ...protocol.control import SetThreads, Status
from ...protocol.generate import Advanced, Cancel
from ...protocol.invoke import STREAM_WINDOW, Call, Consumed, Delegated, Invoke, ReplyChunk, ReplyEnd
from ...schemas.request import InvalidRequest
from ...tasks.progress import progress_reported_to
from ..channel import Channel
from ..formatted_jobs import FormattedJobs

log = logging.getLogger(__name__)

STANDARD_ERROR = 2
END = object()
OWN_ROLLING_BATCH = (
    "the handler runs a rolling batch of its own (it answered with last=False), which is not supported; "
    "return each request's whole reply or a stream, or leave the batch to HuggingFaceService"
)
TIME_SLICE = 0.1  # seconds for which a task runs before it sends a heartbeat, and lets another call have a turn


class CallCancelled(BaseException):
    """Unwinds a built-in task whose clients have all left, past the handlers that isolate a request's failure."""


def _postpone_traceback(timeout: float | None) -> None:
    if timeout:
        faulthandler.dump_traceback_later(max(0.9 * timeout, timeout - 1), file=STANDARD_ERROR)


@contextmanager
def traceback_if_stuck(timeout: float | None) -> Iterator[None]:
    """Shortly before the front end would kill this process, the log gets each thread's traceback."""
    _postpone_traceback(timeout)
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()


@dataclass
class FlowControl:
    """How far an open call's stream is ahead of its client. Each count has one thread that writes it."""

    sent: int = 0
    consumed: int = 0
    cancelled: bool = False
    changed: Callable[[], object] = lambda: None

    @property
    def window_full(self) -> bool:
        return self.sent - self.consumed > STREAM_WINDOW and not self.cancelled


class Calls(ABC):
    entry: EntryPoint

    def __init__(self, channel: Channel, config: EngineConfig, handling: HandlerConfig) -> None:
        self.handling = handling
        self.sends_heartbeats = True  # unless a step loop does
        self.formatted: FormattedJobs | None = None
        self.store: object = None  # torch.distributed's, which must outlive the load
        self._channel, self._config = channel, config
        self._flows: dict[int, FlowControl] = {}
        self._runner = asyncio.Runner()
        self._threads = self._wanted_threads = config.threads

    def take(self, message: Message) -> bool:
        """On the channel's thread. False if the message is for the engine."""
        match message:
            case Invoke():
                self._flows.update({call.id: FlowControl() for call in message.calls})
                self._enqueue(message)
            case Cancel() if flow := self._flows.get(message.id):
                self._cancel(message.id, flow)
            case Consumed():
                if flow := self._flows.get(message.id):
                    flow.consumed += message.size
                    flow.changed()
            case SetThreads() if self.sends_heartbeats:
                self._wanted_threads = message.threads
            case _:
                return False
        return True

    @abstractmethod
    def _enqueue(self, invoke: Invoke) -> None: ...

    @abstractmethod
    def run(self) -> NoReturn: ...

    def _cancel(self, call_id: int, flow: FlowControl) -> None:
        flow.cancelled = True
        flow.changed()

    def wait_for(self, result: Any) -> Any:
        """Waits for a coroutine's result. No event loop runs otherwise, so a handler may start its own."""

        async def wait(awaitable: Awaitable[Any]) -> Any:
            return await awaitable

        return self._runner.run(wait(result)) if inspect.isawaitable(result) else result

    def _send(self, messages: Sequence[Message]) -> None:
        """Other ranks make the same calls, and their answers are dropped."""
        own = () if self._config.rank else messages
        self._channel.send([*own, Status()] if self.sends_heartbeats else own)

    def _send_chunks(self, call_id: int, messages: Sequence[Message]) -> None:
        flow = self._flows[call_id]
        if flow.cancelled or self._config.rank:
            messages = [ReplyChunk(call_id, b"")]
        flow.sent += sum(len(message.data) for message in messages if isinstance(message, ReplyChunk))
        self._send(messages)

    def _apply_threads(self) -> None:
        if self._threads != self._wanted_threads and (torch := sys.modules.get("torch")):
            self._threads = self._wanted_threads
            torch.set_num_threads(self._threads)

    def _complete_reply(self, call: Call, output: Output) -> Message:
        if not isinstance(output, DelegatedOutput) or output.code >= 300:
            return reply_of(call.id, output)
        if not output.content.is_empty():
            raise HandlerError("the handler added to an output that the engine fills; use an output formatter")
        if not (self.formatted and output.formatter):
            return Delegated(call.id, output.body, headers_of(output), None, output.reformatted)
        self.formatted.remember(call.id, output)
        origin, convention = call_of(call.id, output.inputs), self.formatted.convention_of(output.formatter)
        return Delegated(
            call.id, output.body, headers_of(output), origin, output.reformatted, takes_openai_reply(convention)
        )

    def _failure(self, error: BaseException) -> Output:
        if isinstance(error, HandlerError):
            log.error("%s", error)
            return Output().error(error, error.status)
        if not isinstance(error, InvalidRequest):
            log.error("The handler raised", exc_info=error)
        return failure_output(error)

    def _stream_failure(self, call_id: int, error: BaseException) -> ReplyEnd:
        self._failure(error)
        return ReplyEnd(call_id, describe(error), status_of(error))

    def _finalize(self, output: Output) -> None:
        try:
            output.execute_finalize()
        except Exception:
            log.exception("The output's finalize function raised")


class SerialCalls(Calls):
    """One call at a time, on the main thread."""

    def __init__(self, channel: Channel, config: EngineConfig, handling: HandlerConfig) -> None:
        super().__init__(channel, config, handling)
        self._inbox: SimpleQueue[Invoke] = SimpleQueue()
        self._rolling_asked = str(handling.properties.get("rolling_batch", "disable")).lower() != "disable"
        self._holds_requests = False
        self._slice_began = 0.0

    def _enqueue(self, invoke: Invoke) -> None:
        self._inbox.put(invoke)

    def run(self) -> NoReturn:
        while True:
            try:
                calls = self._inbox.get(timeout=self._config.heartbeat).calls
            except Empty:
                if self.sends_heartbeats:
                    self._send([])
                continue
            self._apply_threads()
            self._serve_to_end(calls)

    def _serve_to_end(self, calls: list[Call]) -> None:
        self._slice_began = time.monotonic()
        try:
            self._serve(calls)
        except CallCancelled:
            self._send([ReplyEnd(call.id, "the call was cancelled") for call in calls])
        for call in calls:
            del self._flows[call.id]

    @contextmanager
    def _watched(self, call_ids: Sequence[int]) -> Iterator[None]:
        """The timeout is for one forward of a built-in task, or else for all that is in the `with`."""
        with traceback_if_stuck(self.handling.call_timeout), progress_reported_to(partial(self._on_progress, call_ids)):
            yield

    def _on_progress(self, call_ids: Sequence[int], may_yield: bool) -> None:
        # A user's handler is left to finish, since it may have side effects.
        if not self.entry.own and all(self._flows[call_id].cancelled for call_id in call_ids):
            raise CallCancelled
        if time.monotonic() - self._slice_began >= min(TIME_SLICE, self._config.heartbeat):
            self._send([ReplyChunk(call_ids[0], b"")])
            if may_yield:
                self._yield_turn(call_ids)
            _postpone_traceback(self.handling.call_timeout)
            self._slice_began = time.monotonic()

    def _yield_turn(self, call_ids: Sequence[int]) -> None:
        """Here no other call is ever under way."""

    def _wait_for_reader(self, changed: threading.Event) -> None:
        changed.wait()
        changed.clear()

    def _serve(self, calls: list[Call]) -> None:
        try:
            output = self._call(calls)
            pairs = list(zip(calls, split(output, len(calls)), strict=True))
            whole = [self._complete_reply(call, answer) for call, answer in pairs if answer.stream_content is None]
        except (Exception, asyncio.CancelledError) as error:
            failure = self._failure(error)
            self._send([reply_of(call.id, failure) for call in calls])
            return
        if whole:
            self._send(whole)
        for call, answer in pairs:
            if answer.stream_content is not None:
                self._stream(call.id, answer)
        if output.finalize_function:
            with traceback_if_stuck(self.handling.call_timeout):
                self._finalize(output)
            # The next call may have been waiting, and its time starts only now.
            self._send([ReplyChunk(call_id, b"") for call_id in list(self._flows)])

    def _call(self, calls: list[Call]) -> Output:
        """A handler that has kept a request for its next call is never called again: it would answer the wrong one."""
        if self._holds_requests:
            raise HandlerError(OWN_ROLLING_BATCH)
        inputs = input_of(calls)
        with self._watched([call.id for call in calls]):
            result = self.wait_for(self.entry.function_for(inputs)(inputs))
            output = as_output(service.handle(inputs) if result is None and self.handling.falls_through else result)
        if is_rolling_step(output, in_json=self._rolling_asked):
            self._holds_requests = True
            raise HandlerError(OWN_ROLLING_BATCH)
        return output

    def _stream(self, call_id: int, output: Output) -> None:
        flow, streamer, source = self._flows[call_id], ReplyStream(call_id, output), output.stream_content
        ending: list[Message] = []
        flow.changed = (changed := threading.Event()).set
        try:
            self._send([Advanced(call_id)])
            items = aiter(source) if isinstance(source, AsyncIterable) else iter(source)
            # Ranks may be waiting for one another inside the generator, so with several it runs to its end.
            while not streamer.done and not (flow.cancelled and self._config.ranks == 1):
                with self._watched([call_id]):
                    item = self.wait_for(anext(items, END)) if isinstance(items, AsyncIterator) else next(items, END)
                messages = streamer.end() if item is END else streamer.push(item)
                ending = [messages.pop()] if streamer.done else []
                self._send_chunks(call_id, messages)
                while flow.window_full:
                    self._wait_for_reader(changed)
        except CallCancelled:
            pass
        except (Exception, asyncio.CancelledError) as error:
            ending = [self._stream_failure(call_id, error)]
        with suppress(Exception):
            self.wait_for(source.aclose() if hasattr(source, "aclose") else source.close())
        self._send(ending or [ReplyEnd(call_id)])
