"""Reads a text that is still being written.

A parser is a generator that calls these methods with `yield from`. They yield when they need more of the text, so what
the parser finds does not depend on how the text was cut, and nothing is read twice.
"""

import re
from collections.abc import Callable, Generator, Sequence
from typing import TypeAlias, TypeVar

T = TypeVar("T")
Reading: TypeAlias = Generator[None, None, T]
Sink = Callable[[str], object]

WHITESPACE = re.compile(r"\s*")


class Malformed(Exception):
    """The text is not what the parser expects."""


def _start_of(marker: str, text: str, at: int, last: bool) -> int:
    """Where the marker is, or where it may be beginning at the text's end."""
    if (found := text.find(marker, at)) >= 0:
        return found
    starts = () if last else range(max(at, len(text) - len(marker) + 1), len(text))
    return next((start for start in starts if marker.startswith(text[start:])), len(text))


class Scanner:
    def __init__(self) -> None:
        self._text, self._at, self._dropped, self._last = "", 0, 0, False

    def feed(self, piece: str, last: bool) -> None:
        self._dropped += self._at
        self._text, self._at, self._last = self._text[self._at :] + piece, 0, last

    @property
    def position(self) -> int:
        """How many characters have been read."""
        return self._dropped + self._at

    def _advance(self, end: int) -> str:
        read, self._at = self._text[self._at : end], end
        return read

    def next_character(self) -> Reading[str]:
        """Without reading it. Empty at the text's end."""
        while self._at == len(self._text) and not self._last:
            yield
        return self._text[self._at : self._at + 1]

    def read(self, count: int) -> Reading[str]:
        while len(self._text) - self._at < count:
            if self._last:
                raise Malformed
            yield
        return self._advance(self._at + count)

    def peek(self, marker: str) -> Reading[bool]:
        while not self._last and len(self._text) - self._at < len(marker) and marker.startswith(self._text[self._at :]):
            yield
        return bool(marker) and self._text.startswith(marker, self._at)

    def take(self, marker: str) -> Reading[bool]:
        if seen := (yield from self.peek(marker)):
            self._at += len(marker)
        return seen

    def accept(self, marker: str) -> Reading[bool]:
        """`take`, after any whitespace."""
        yield from self.span(WHITESPACE)
        return (yield from self.take(marker))

    def expect(self, marker: str) -> Reading[None]:
        if not (yield from self.accept(marker)):
            raise Malformed

    def stream(self, characters: re.Pattern[str], sink: Sink) -> Reading[None]:
        """Reads a run of one class of characters, such as `[a-z]*`, and passes it on as it comes."""
        while True:
            if (match := characters.match(self._text, self._at)) and match.end() > self._at:
                sink(self._advance(match.end()))
            if self._at < len(self._text) or self._last:
                return
            yield

    def span(self, characters: re.Pattern[str]) -> Reading[str]:
        pieces: list[str] = []
        yield from self.stream(characters, pieces.append)
        return "".join(pieces)

    def until(self, markers: Sequence[str], sink: Sink) -> Reading[str]:
        """Passes on all before the first of the markers, and gives that one, unread. Empty if the text ends first."""
        while True:
            starts = [_start_of(marker, self._text, self._at, self._last) for marker in markers]
            if (end := min(starts, default=len(self._text))) > self._at:
                sink(self._advance(end))
            found = next((marker for marker in markers if self._text.startswith(marker, self._at)), "")
            if found or self._last:
                return found
            yield
