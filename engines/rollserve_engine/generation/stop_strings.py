"""Finds stop strings in a text as it grows, and holds back whatever may be the start of one."""

from collections.abc import Sequence


class _Matcher:
    """One stop string. The start of its partial match only ever moves on, so the work is linear in the text."""

    def __init__(self, stop: str) -> None:
        self.stop = stop
        self.held = 0  # how many characters of the output its partial match covers
        self._partial = ""
        self._skipped: list[int] = []  # the places in `_partial` of skipped special tokens' characters

    def push(self, piece: str, shown: bool, may_stop: bool) -> tuple[int, int] | None:
        """A match's end and start, counted back from the output's end."""
        stop, text = self.stop, self._partial + piece
        if stop[0] not in text:
            return None
        if not shown:
            self._skipped += range(len(self._partial), len(text))
        if may_stop and len(text) >= len(stop) and (start := text.find(stop)) >= 0:
            return self._shown_from(start + len(stop), text), self._shown_from(start, text)
        start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
        while start >= 0 and not stop.startswith(text[start:]):
            start = text.find(stop[0], start + 1)
        start = len(text) if start < 0 else start
        if start and self._skipped:
            self._skipped = [place - start for place in self._skipped if place >= start]
        self._partial = text[start:]
        self.held = len(self._partial) - len(self._skipped)
        return None

    def _shown_from(self, start: int, text: str) -> int:
        return len(text) - start - sum(place >= start for place in self._skipped)


class StopStrings:
    """The first match to be completed wins, so the result does not depend on how the text was cut into tokens."""

    def __init__(self, stops: Sequence[str], include_match: bool) -> None:
        self._matchers = [_Matcher(stop) for stop in stops if stop]
        self._include_match = include_match
        self._held = ""
        self.matched: str | None = None

    def push(self, piece: str, *, may_stop: bool = True, skipped: str = "") -> str:
        """The text that is now known to come before any stop string.

        `skipped` is a special token that the output leaves out, just before the piece. Only a stop string that holds
        all of it sees it: "end" must not match in <|im_end|>.
        """
        if not self._matchers:
            return piece
        if skipped:
            seeing = [matcher for matcher in self._matchers if skipped in matcher.stop]
            if matches := [(*match, one.stop) for one in seeing if (match := one.push(skipped, False, may_stop))]:
                return self._cut(self._held, matches)
        text = self._held + piece
        if matches := [(*match, one.stop) for one in self._matchers if (match := one.push(piece, True, may_stop))]:
            return self._cut(text, matches)
        safe = len(text) - max([matcher.held for matcher in self._matchers])
        self._held = text[safe:]
        return text[:safe]

    def _cut(self, text: str, matches: list[tuple[int, int, str]]) -> str:
        end, start, self.matched = max(matches)
        self._held = ""
        return text[: len(text) - (end if self._include_match else start)]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held
