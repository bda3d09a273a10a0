"""Turns tokens into text as they come."""

from collections.abc import Sequence

from .tokenizer import Tokenizer

INCOMPLETE = "\ufffd"
CONTEXT_TOKENS = 8


class Detokenizer:
    """Decodes each token with the one before it, since SentencePiece drops a leading space from a token alone."""

    def __init__(
        self, tokenizer: Tokenizer, prompt_ids: Sequence[int], skip_special_tokens: bool, markers: Sequence[str] = ()
    ) -> None:
        """`markers` are never skipped."""
        self._decode = tokenizer.decode
        self._skipped = tokenizer.special_ids if skip_special_tokens else frozenset()
        if markers:
            self._skipped -= {tokenizer.added_ids.get(marker) for marker in markers}
        self._pending: list[int] = []  # tokens that end inside a character
        self._released = 0  # characters of those that were already given out
        self._set_context(self._prompt_tail([id for id in prompt_ids if id not in self._skipped]))

    def _prompt_tail(self, ids: list[int]) -> list[int]:
        """The shortest tail that holds whole characters: a broken one would spoil the bytes that follow it."""
        tails = (ids[-length:] for length in range(1, CONTEXT_TOKENS + 1))
        return next((tail for tail in tails if INCOMPLETE not in self._decode(tail)), [])

    def _set_context(self, ids: list[int]) -> None:
        self._context, self._context_text = ids, self._decode(ids)

    def _text_of(self, ids: list[int]) -> str:
        text = self._decode(self._context + ids)
        # With byte fallback, an unfinished character makes its whole run of bytes unreadable, the context's included.
        return text[len(self._context_text) :] if text.startswith(self._context_text) else self._decode(ids)

    def push(self, token_id: int) -> str:
        """The whole characters that this token completes."""
        if token_id in self._skipped:
            return ""
        self._pending.append(token_id)
        text = self._text_of(self._pending)
        whole = text.rstrip(INCOMPLETE)
        piece, self._released = whole[self._released :], max(self._released, len(whole))
        if text and whole == text:
            self._set_context(self._pending)
            self._pending, self._released = [], 0
        return piece

    def flush(self) -> str:
        """What is left when the text ends inside a character."""
        return self._text_of(self._pending)[self._released :] if self._pending else ""

    def peek(self, token_id: int) -> str:
        """How a token would read if it came next."""
        return self._text_of([token_id])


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
