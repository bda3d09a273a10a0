"""Splits an assistant's text, as it comes, into thinking, content and tool calls.

Whatever might still turn out to be a marker is held back, so the parts do not depend on how the text was cut.
"""

from dataclasses import dataclass, field

from .conventions import END_THINK, THINK, call_style
from .tool_calls import ToolCall, read_calls
from .tools import ToolChoice


@dataclass
class Parts:
    reasoning: str = ""
    content: str = ""
    calls: list[ToolCall] = field(default_factory=list)


def _start_of(marker: str, text: str) -> int:
    """Where the marker is, or where it may be beginning at the text's end."""
    if (found := text.find(marker)) >= 0:
        return found
    starts = range(max(0, len(text) - len(marker) + 1), len(text))
    return next((start for start in starts if marker.startswith(text[start:])), len(text))


class ThinkingSplitter:
    def __init__(self, opened: bool) -> None:
        self._state = self._thinking if opened else self._undecided
        self._held = ""

    def push(self, piece: str, last: bool) -> Parts:
        text, self._held = self._held + piece, ""
        return self._state(text, last)

    def _undecided(self, text: str, last: bool) -> Parts:
        start = text.lstrip()
        if start.startswith(THINK):
            self._state = self._thinking
            return self._thinking(start.removeprefix(THINK), last)
        if THINK.startswith(start) and not last:
            self._held = text
            return Parts()
        self._state = self._answering
        return Parts(content=text)

    def _thinking(self, text: str, last: bool) -> Parts:
        thought, closed, answer = text.partition(END_THINK)
        if closed:
            return Parts(thought, self._before_answer(answer, last).content)
        end = len(text) if last else _start_of(END_THINK, text)
        self._held = text[end:]
        return Parts(text[:end])

    def _before_answer(self, text: str, last: bool) -> Parts:
        answer = text.lstrip("\n")
        self._state = self._answering if answer else self._before_answer
        return Parts(content=answer)

    def _answering(self, text: str, last: bool) -> Parts:
        return Parts(content=text)


class CallSplitter:
    """From the first marker on it keeps the text to the end: only a whole call is known not to be content."""

    def __init__(self, offer: ToolChoice) -> None:
        self._offer, self._style = offer, call_style(offer.parser)
        self._held = ""  # blanks, which do not belong to the content if a call follows, and a marker's beginning
        self._kept: list[str] = []
        self._said_nothing = True

    def push(self, piece: str, last: bool) -> Parts:
        content = ""
        if self._kept:
            self._kept.append(piece)
        else:
            content = self._release(self._held + piece)
        if not last:
            return Parts(content=content)
        kept = "".join(self._kept)
        calls, rest = read_calls(kept, self._style, frozenset(self._offer.callable))
        if not calls or rest.strip():
            content += self._held + rest
        return Parts(content=content, calls=calls if self._offer.parallel else calls[:1])

    def _release(self, text: str) -> str:
        style = self._style
        bare = style.bare and self._said_nothing and text.lstrip().startswith("{")
        start = text.index("{") if bare else _start_of(style.opener, text) if style.opener else len(text)
        content = text[:start].rstrip()
        if bare or (style.opener and text.startswith(style.opener, start)):
            self._held, self._kept = text[len(content) : start], [text[start:]]
        else:
            self._held = text[len(content) :]
        self._said_nothing &= not content
        return content


class Splitter:
    def __init__(self, offer: ToolChoice | None, *, thinks: bool, opened: bool) -> None:
        self._thinking = ThinkingSplitter(opened) if thinks else None
        self._calls = CallSplitter(offer) if offer else None

    def push(self, piece: str, *, last: bool) -> Parts:
        parts = self._thinking.push(piece, last) if self._thinking else Parts(content=piece)
        if self._calls:
            answer = self._calls.push(parts.content, last)
            parts.content, parts.calls = answer.content, answer.calls
        return parts
