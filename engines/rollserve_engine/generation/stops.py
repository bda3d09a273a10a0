"""Ends a text at a stop string without ever letting a piece of one out."""

from collections.abc import Sequence


class StopStrings:
    """The first match to be completed wins, so the result does not depend on how the text was cut into tokens."""

    def __init__(self, stops: Sequence[str], include_match: bool) -> None:
        self._stops = stops
        self._include_match = include_match
        self._held = ""
        self.matched = False

    def push(self, piece: str, *, may_stop: bool = True) -> str:
        """The text that is now known to come before any stop string."""
        if not self._stops:
            return piece
        text = self._held + piece
        match = self._first_match(text) if may_stop else None
        if match:
            end, start = match
            self.matched, self._held = True, ""
            return text[: end if self._include_match else start]
        safe = min(self._start_of_partial_match(text, stop) for stop in self._stops)
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held

    def _first_match(self, text: str) -> tuple[int, int] | None:
        starts = ((stop, text.find(stop, max(0, len(self._held) - len(stop) + 1))) for stop in self._stops)
        return min(((start + len(stop), start) for stop, start in starts if start >= 0), default=None)

    @staticmethod
    def _start_of_partial_match(text: str, stop: str) -> int:
        start = max(0, len(text) - len(stop) + 1)
        while (start := text.find(stop[0], start)) >= 0:
            if stop.startswith(text[start:]):
                return start
            start += 1
        return len(text)
