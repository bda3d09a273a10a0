"""A transformers tokenizer, cut down to what generation needs and safe to call from several threads."""

from collections.abc import Sequence
from typing import Any


class Tokenizer:
    def __init__(self, tokenizer: Any) -> None:
        self._slow = tokenizer
        self._fast = getattr(tokenizer, "backend_tokenizer", None)
        if self._fast is not None:
            self._fast.no_truncation()
            self._fast.no_padding()
        added = tokenizer.added_tokens_decoder
        self.special_ids = frozenset(
            {*tokenizer.all_special_ids, *(id for id, token in added.items() if token.special)}
        )
        self.longest_token: int = max(map(len, tokenizer.get_vocab()))

    def encode(self, text: str) -> list[int]:
        if self._fast is None:
            return list(self._slow.encode(text, verbose=False))
        # Unlike `encode`, the batch call releases the interpreter lock, so the step loop keeps running.
        return list(self._fast.encode_batch([text])[0].ids)

    def decode(self, ids: Sequence[int]) -> str:
        """Special tokens are spelled out, and spaces are not tidied: that would rewrite text already sent."""
        if self._fast is None:
            return str(self._slow.decode(ids, clean_up_tokenization_spaces=False))
        return str(self._fast.decode(ids, skip_special_tokens=False))
