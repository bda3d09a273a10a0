"""Turns tokens into text as they come."""

import codecs
from collections.abc import Sequence

from .token_bytes import REPLACEMENT
from .tokenizer import Tokenizer

CONTEXT_TOKENS = 8
MAX_PENDING_TOKENS = 32  # They are decoded again with each new one, and a model may babble broken bytes for ever.


class Detokenizer:
    """Decodes each token with the one before it, since SentencePiece drops a leading space from a token alone.

    Parts of characters go through a UTF-8 decoder. If their bytes are not known, they wait until `decode` reads them.
    """

    def __init__(
        self, tokenizer: Tokenizer, prompt_ids: Sequence[int], skip_special_tokens: bool, markers: Sequence[str] = ()
    ) -> None:
        """`markers` are never skipped."""
        self._decode, self._partial_bytes = tokenizer.decode, tokenizer.token_bytes.partial
        self._decode_token = tokenizer.decode_token
        self._skipped = tokenizer.special_ids if skip_special_tokens else frozenset()
        if markers:
            self._skipped -= {tokenizer.added_ids.get(marker) for marker in markers}
        self._unfinished = b""  # the first bytes of a character
        self._pending: list[int] = []  # tokens that do not read as whole characters yet
        self._released = 0  # characters of those that were already given out
        self._set_context(self._prompt_tail([id for id in prompt_ids if id not in self._skipped]))

    def _prompt_tail(self, ids: list[int]) -> list[int]:
        """The shortest tail that holds whole characters: a broken one would spoil the bytes that follow it."""
        tails = (ids[-length:] for length in range(1, CONTEXT_TOKENS + 1))
        return next((tail for tail in tails if REPLACEMENT not in self._decode(tail)), ids[-1:])

    def _set_context(self, ids: list[int]) -> None:
        self._context, self._context_text = ids, self._decode_token(ids[0]) if len(ids) == 1 else self._decode(ids)

    def _text_of(self, ids: list[int]) -> str:
        text = self._decode(self._context + ids)
        # With byte fallback, an unfinished character makes its whole run of bytes unreadable, the context's included.
        return text[len(self._context_text) :] if text.startswith(self._context_text) else self._decode(ids)

    def push(self, token_id: int) -> str:
        """The whole characters that this token completes."""
        if token_id in self._skipped:
            return ""
        if data := self._partial_bytes(token_id):
            return self._push_bytes(token_id, data)
        self._pending.append(token_id)
        text = self._text_of(self._pending)
        whole = text.rstrip(REPLACEMENT) if len(self._pending) < MAX_PENDING_TOKENS else text
        piece = whole[self._released :]
        if text and whole == text:
            self._set_context(self._pending[-CONTEXT_TOKENS:])
            self._pending, self._released = [], 0
        elif len(self._pending) < MAX_PENDING_TOKENS:
            self._released += len(piece)
        else:  # None of them has any text.
            self._pending = []
        return self._flush_unfinished() + piece if self._unfinished and piece else piece

    def _push_bytes(self, token_id: int, data: bytes) -> str:
        before, data = self._flush_pending(), self._unfinished + data
        text, used = codecs.utf_8_decode(data, "replace", False)
        self._unfinished = data[used:]
        self._set_context([token_id])
        return before + text

    def _flush_unfinished(self) -> str:
        unfinished, self._unfinished = self._unfinished, b""
        return unfinished.decode(errors="replace")

    def _flush_pending(self) -> str:
        rest = self._text_of(self._pending)[self._released :] if self._pending else ""
        self._pending, self._released = [], 0
        return rest

    def flush(self) -> str:
        """What is left when the text ends inside a character."""
        return self._flush_unfinished() + self._flush_pending()

    def peek(self, token_id: int) -> str:
        """How a token would read if it came next."""
        if data := self._partial_bytes(token_id):
            return data.decode(errors="replace")
        return self._text_of([*self._pending, token_id])[self._released :]

    def skipped_text(self, token_id: int) -> str:
        """The text of a special token that `push` leaves out. Empty for any other token."""
        return self._decode_token(token_id) if token_id in self._skipped else ""
