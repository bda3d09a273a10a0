"""Splits a model's streamed text into reasoning, content and tool calls.

Whatever might still turn out to be a marker is held back, so the result does not depend on how the text was cut.
"""

import io
import re
import secrets
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from ..rendering import CompletionOutput
from ..request import GenerationRequest
from .formats import CALL, CHANNEL, END, HARMONY, MESSAGE, RETURN, START, ReasoningFormat, reasoning_format
from .scanner import WHITESPACE, Malformed, Reading, Scanner
from .tool_calls import NAME_CHARACTERS, CallReader, ToolCall

_LINE_BREAKS = re.compile(r"\n*")
_RECIPIENT = re.compile(f"to=({NAME_CHARACTERS}+)")
_MESSAGE_ENDS = (END, CALL, RETURN)


class ToolCallDelta(NamedTuple):
    number: int  # among the reply's calls
    name: str | None  # given only in a call's first delta
    arguments: str


@dataclass
class MessageDelta:
    reasoning: str = ""
    content: str = ""
    calls: list[ToolCallDelta] = field(default_factory=list)
    spans: list[range] = field(default_factory=list)  # where `content` is in all the text that was pushed


class OutputParser:
    """For one of a chat's outputs. Push each token's text, or the whole text at once.

    The text of a call that turns out broken is content. If part of it was given out as a call, that stays unfinished.
    """

    def __init__(self, request: GenerationRequest, output: CompletionOutput) -> None:
        self._scanner, self._text = Scanner(), io.StringIO()
        self._reader = request.tool_calls and CallReader(self._scanner, request.tool_calls, self._skip)
        self._parallel = bool(request.tool_calls and request.tool_calls.parallel)
        self._include_reasoning = request.include_reasoning
        self._reasoning: list[str] = []  # These two are given out by the current push.
        self._spans: list[range] = []
        self._blank: list[range] = []  # whitespace, which is dropped if only calls follow
        self._sorted = 0  # The text before this has been told apart.
        self._is_reading_call = self._has_late_content = False
        self._next_call = self._sent_calls = self._sent_pieces = 0
        self.has_calls = False  # complete ones
        self._program = self._read(reasoning_format(request.parameters), output.thinking)

    def push(self, piece: str, *, last: bool) -> MessageDelta:
        self._text.seek(0, io.SEEK_END)
        self._text.write(piece)
        self._scanner.feed(piece, last)
        next(self._program, None)
        reasoning, spans, self._reasoning, self._spans = self._reasoning, self._spans, [], []
        content = "".join(map(self._slice, spans))
        return MessageDelta("".join(reasoning) * self._include_reasoning, content, self._call_deltas(last), spans)

    def new_call_id(self, prefix: str) -> str:
        """An id that the model's template will accept when the call comes back in a later message."""
        is_short = self._reader and self._reader.style.short_ids
        return secrets.token_hex(5)[:9] if is_short else prefix + secrets.token_hex(12)

    def _slice(self, span: range) -> str:
        self._text.seek(span.start)
        return self._text.read(len(span))

    def _call_deltas(self, last: bool) -> list[ToolCallDelta]:
        deltas = []
        calls: list[ToolCall] = self._reader.calls if self._reader else []
        while self._next_call < len(calls) and (self._parallel or not self.has_calls):
            call = calls[self._next_call]
            is_open = not (call.complete or last) and call is calls[-1] and self._is_reading_call
            if call.name and (call.complete or is_open) and (pieces := call.arguments[self._sent_pieces :]):
                is_new = not self._sent_pieces
                self._sent_calls += is_new
                self._sent_pieces += len(pieces)
                deltas.append(ToolCallDelta(self._sent_calls - 1, call.name if is_new else None, "".join(pieces)))
            if is_open:
                break
            self.has_calls |= call.complete
            self._next_call, self._sent_pieces = self._next_call + 1, 0
        return deltas

    def _skip(self) -> None:
        """What has been read is no content."""
        self._sorted = self._scanner.position

    def _keep(self, _read: str = "") -> None:
        """What has been read is content."""
        span, self._sorted = range(self._sorted, self._scanner.position), self._scanner.position
        size = len(self._slice(span).rstrip()) if self._reader else len(span)
        if size:
            self._spans += [*self._blank, span[:size]]
            self._blank = []
            self._has_late_content = bool(self._reader and self._reader.calls)
        if size < len(span):
            self._blank.append(span[size:])

    def _read(self, reasoning: ReasoningFormat | None, opened: bool) -> Reading[None]:
        if reasoning is HARMONY:
            yield from self._read_channels()
        else:
            if reasoning:
                yield from self._read_reasoning(reasoning, opened)
            yield from self._read_answer()
        self._keep()
        if self._has_late_content or not (self._reader and any(call.complete for call in self._reader.calls)):
            self._spans += self._blank

    def _read_reasoning(self, style: ReasoningFormat, opened: bool) -> Reading[None]:
        if not opened:
            if not (yield from self._scanner.accept(style.opener)):
                return
            yield from self._scanner.take(style.label)
        yield from self._scanner.until([style.closer], self._reasoning_sink)
        yield from self._scanner.take(style.closer)
        yield from self._scanner.span(_LINE_BREAKS)
        self._skip()

    def _reasoning_sink(self, text: str) -> None:
        self._reasoning.append(text)

    def _read_answer(self) -> Reading[None]:
        scanner, reader = self._scanner, self._reader
        if not reader:
            yield from scanner.until([], self._keep)
            return
        yield from scanner.span(WHITESPACE)
        self._keep()
        bare = reader.style.bare and (yield from scanner.peek(reader.style.first_character))
        while bare or (yield from scanner.until([reader.style.opener] if reader.style.opener else [], self._keep)):
            yield from self._try(reader.read_calls())
            bare = False

    def _try(self, calls: Reading[None]) -> Reading[None]:
        self._is_reading_call = True
        with suppress(Malformed):
            yield from calls
        self._is_reading_call = False
        self._keep()

    def _read_channels(self) -> Reading[None]:
        """Harmony: each message has a header, which names its channel and any function that it is for."""
        scanner = self._scanner
        yield from scanner.span(WHITESPACE)
        # Without a header, the prompt has left a message open.
        has_header = (yield from scanner.peek(CHANNEL)) or (yield from scanner.peek("to="))
        while (yield from scanner.next_character()):
            header: list[str] = []
            if has_header:
                yield from scanner.until([MESSAGE], header.append)
                yield from scanner.take(MESSAGE)
            yield from self._read_message("".join(header))
            for marker in (*_MESSAGE_ENDS, START):
                yield from scanner.take(marker)
            self._skip()
            has_header = True

    def _read_message(self, header: str) -> Reading[None]:
        recipient = _RECIPIENT.search(header)
        if header and not recipient:
            self._skip()
        elif recipient and self._reader:
            yield from self._try(self._read_function_message(self._reader, recipient[1].removeprefix("functions.")))
        is_thought = not recipient and f"{CHANNEL}analysis" in header
        yield from self._scanner.until(_MESSAGE_ENDS, self._reasoning_sink if is_thought else self._keep)

    def _read_function_message(self, reader: CallReader, name: str) -> Reading[None]:
        yield from reader.read_arguments(name)
        reader.complete()
