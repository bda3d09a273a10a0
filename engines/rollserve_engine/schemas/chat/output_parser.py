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


def _start_of(marker: str, text: str) -> int:
    """Where the marker is, or where it may be beginning at the text's end."""
    if (found := text.find(marker)) >= 0:
        return found
    starts = range(max(0, len(text) - len(marker) + 1), len(text))
    return next((start for start in starts if marker.startswith(text[start:])), len(text))


class ReasoningParser:
    def __init__(self, opened: bool) -> None:
        self._state = self._in_reasoning if opened else self._at_start
        self._held = ""

    def push(self, piece: str, last: bool) -> MessageDelta:
        text, self._held = self._held + piece, ""
        return self._state(text, last)

    def _at_start(self, text: str, last: bool) -> MessageDelta:
        start = text.lstrip()
        if start.startswith(THINK):
            self._state = self._in_reasoning
            return self._in_reasoning(start.removeprefix(THINK), last)
        if THINK.startswith(start) and not last:
            self._held = text
            return MessageDelta()
        self._state = self._in_content
        return MessageDelta(content=text)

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
        self._held = ""  # whitespace, which is dropped if a call follows, and what may be the start of a marker
        self._buffered: list[str] = []
        self._no_content_yet = True

    def push(self, piece: str, last: bool) -> MessageDelta:
        content = ""
        if self._buffered:
            self._buffered.append(piece)
        else:
            content = self._release(self._held + piece)
        if not last:
            return MessageDelta(content=content)
        buffered = "".join(self._buffered)
        calls, rest = read_calls(buffered, self._style, frozenset(tool.name for tool in self._allowed.tools))
        if not calls or rest.strip():
            content += self._held + rest
        return MessageDelta(content=content, calls=calls if self._allowed.parallel else calls[:1])

    def _release(self, text: str) -> str:
        style = self._style
        bare = style.bare and self._no_content_yet and text.lstrip().startswith("{")
        start = text.index("{") if bare else _start_of(style.opener, text) if style.opener else len(text)
        content = text[:start].rstrip()
        if bare or (style.opener and text.startswith(style.opener, start)):
            self._held, self._buffered = text[len(content) : start], [text[start:]]
        else:
            self._held = text[len(content) :]
        self._no_content_yet &= not content
        return content


class OutputParser:
    """For one of a chat's outputs. Push each token's text, or the whole text at once."""

    def __init__(self, request: GenerationRequest, output: CompletionOutput) -> None:
        self._reasoning = ReasoningParser(output.thinking) if request.parameters.thinks else None
        self._tools = ToolCallParser(request.tool_calls) if request.tool_calls else None
        self._short_ids = request.tool_calls and tool_call_format(request.tool_calls.parser).short_ids

    def push(self, piece: str, *, last: bool) -> MessageDelta:
        delta = self._reasoning.push(piece, last) if self._reasoning else MessageDelta(content=piece)
        if self._tools:
            parsed = self._tools.push(delta.content, last)
            delta.content, delta.calls = parsed.content, parsed.calls
        return delta

    def new_call_id(self, prefix: str) -> str:
        """An id that the model's template will accept when the call comes back in a later message."""
        return secrets.token_hex(5)[:9] if self._short_ids else prefix + secrets.token_hex(12)
