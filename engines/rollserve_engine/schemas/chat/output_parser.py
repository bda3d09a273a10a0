"""Splits a model's streamed text into reasoning, content and tool calls.

Whatever might still turn out to be a marker is held back, so the result does not depend on how the text was cut.
"""

import secrets
from dataclasses import dataclass, field

from ...protocol.sampling_params import ToolCalls
from ..rendering import CompletionOutput
from ..request import GenerationRequest
from .formats import END_THINK, THINK, tool_call_format
from .tool_calls import ToolCall, read_calls


@dataclass
class MessageDelta:
    reasoning: str = ""
    content: str = ""
    calls: list[ToolCall] = field(default_factory=list)
    spans: list[range] = field(default_factory=list)  # where `content` is in all the text that was pushed


def _start_of(marker: str, text: str) -> int:
    """Where the marker is, or where it may be beginning at the text's end."""
    if (found := text.find(marker)) >= 0:
        return found
    starts = range(max(0, len(text) - len(marker) + 1), len(text))
    return next((start for start in starts if marker.startswith(text[start:])), len(text))


def _shifted(spans: list[range], offset: int) -> list[range]:
    return [range(span.start + offset, span.stop + offset) for span in spans]


class ReasoningParser:
    def __init__(self, opened: bool) -> None:
        self._state = self._in_reasoning if opened else self._at_start
        self._held = ""
        self._blank: list[str] = []  # the whitespace with which the text begins, kept apart so that it is read once

    def push(self, piece: str, last: bool) -> MessageDelta:
        text, self._held = self._held + piece, ""
        return self._state(text, last)

    def _at_start(self, text: str, last: bool) -> MessageDelta:
        start = text.lstrip()
        if start.startswith(THINK):
            self._state = self._in_reasoning
            return self._in_reasoning(start.removeprefix(THINK), last)
        if THINK.startswith(start) and not last:
            self._blank.append(text.removesuffix(start))
            self._held = start
            return MessageDelta()
        self._state = self._in_content
        return MessageDelta(content="".join(self._blank) + text)

    def _in_reasoning(self, text: str, last: bool) -> MessageDelta:
        reasoning, closed, content = text.partition(END_THINK)
        if closed:
            return MessageDelta(reasoning, self._before_content(content, last).content)
        end = len(text) if last else _start_of(END_THINK, text)
        self._held = text[end:]
        return MessageDelta(text[:end])

    def _before_content(self, text: str, last: bool) -> MessageDelta:
        content = text.lstrip("\n")
        self._state = self._in_content if content else self._before_content
        return MessageDelta(content=content)

    def _in_content(self, text: str, last: bool) -> MessageDelta:
        return MessageDelta(content=text)


class ToolCallParser:
    """Buffers all text from the first marker on, since a call that turns out malformed is content."""

    def __init__(self, allowed: ToolCalls) -> None:
        self._allowed, self._style = allowed, tool_call_format(allowed.parser)
        self._blank: list[str] = []  # whitespace, which is dropped if a call follows
        self._held = ""  # after that, what may be the start of a marker
        self._buffered: list[str] = []
        self._released = 0  # characters, all from the text's start

    def push(self, piece: str, last: bool) -> MessageDelta:
        start, content = self._released, ""
        if self._buffered:
            self._buffered.append(piece)
        else:
            content = self._release(self._held + piece)
        delta = MessageDelta(content=content, spans=[range(start, self._released)])
        if last:
            self._finish(delta)
        return delta

    def _finish(self, delta: MessageDelta) -> None:
        held, buffered = "".join(self._blank) + self._held, "".join(self._buffered)
        calls, spans = read_calls(buffered, self._style, frozenset(tool.name for tool in self._allowed.tools))
        delta.calls = calls if self._allowed.parallel else calls[:1]
        rest = "".join(buffered[span.start : span.stop] for span in spans)
        if not calls or rest.strip():
            offset = self._released + len(held)
            delta.content += held + rest
            delta.spans += [range(self._released, offset), *_shifted(spans, offset)]

    def _release(self, text: str) -> str:
        style = self._style
        bare = style.bare and not self._released and text.lstrip().startswith("{")
        start = text.index("{") if bare else _start_of(style.opener, text) if style.opener else len(text)
        content = text[:start].rstrip()
        blank, self._held = text[len(content) : start], text[start:]
        if bare or (style.opener and self._held.startswith(style.opener)):
            self._held, self._buffered = "", [self._held]
        if content:
            content, self._blank = "".join(self._blank) + content, []
        self._blank.append(blank)
        self._released += len(content)
        return content


class OutputParser:
    """For one of a chat's outputs. Push each token's text, or the whole text at once."""

    def __init__(self, request: GenerationRequest, output: CompletionOutput) -> None:
        self._reasoning = ReasoningParser(output.thinking) if request.parameters.thinks else None
        self._tools = ToolCallParser(request.tool_calls) if request.tool_calls else None
        self._short_ids = request.tool_calls and tool_call_format(request.tool_calls.parser).short_ids
        self._pushed = self._after_reasoning = 0  # characters

    def push(self, piece: str, *, last: bool) -> MessageDelta:
        delta = self._reasoning.push(piece, last) if self._reasoning else MessageDelta(content=piece)
        self._pushed += len(piece)
        self._after_reasoning += len(delta.content)
        if self._tools:
            parsed = self._tools.push(delta.content, last)
            delta.content, delta.calls = parsed.content, parsed.calls
            delta.spans = _shifted(parsed.spans, self._pushed - self._after_reasoning) if parsed.content else []
        elif delta.content:
            delta.spans = [range(self._pushed - len(delta.content), self._pushed)]
        return delta

    def new_call_id(self, prefix: str) -> str:
        """An id that the model's template will accept when the call comes back in a later message."""
        return secrets.token_hex(5)[:9] if self._short_ids else prefix + secrets.token_hex(12)
