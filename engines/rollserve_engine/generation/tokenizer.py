"""A transformers tokenizer, cut down to what generation needs and safe to call from several threads."""

from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import Any

from .token_bytes import TokenBytes

CACHED_TOKENS = 1 << 14


class Tokenizer:
    content_format: str | None = None  # of a chat's messages. None: whichever the template reads

    def __init__(self, tokenizer: Any) -> None:
        self.original = tokenizer
        self._chat_template: str | None = None
        self._fast = getattr(tokenizer, "backend_tokenizer", None)
        if self._fast is not None:
            self._fast.no_truncation()
            self._fast.no_padding()
        self.token_bytes = TokenBytes(self._fast)
        self.decode_token = lru_cache(CACHED_TOKENS)(lambda token_id: self.decode([token_id]))
        added = tokenizer.added_tokens_decoder
        self.special_ids = frozenset(
            {*tokenizer.all_special_ids, *(id for id, token in added.items() if token.special)}
        )
        self.added_ids = {str(token): id for id, token in added.items()}
        self.longest_token: int = max(map(len, tokenizer.get_vocab()))

    @cached_property
    def start_ids(self) -> list[int]:
        """The special tokens that open a prompt, whether this tokenizer adds them or a chat template does."""
        plain, whole = self.encode("a", add_special_tokens=False), self.encode("a")
        added = next((whole[:at] for at in range(len(whole)) if whole[at : at + len(plain)] == plain), [])
        bos = getattr(self.original, "bos_token_id", None)
        return added or ([] if bos is None else [bos])

    @property
    def has_chat_template(self) -> bool:
        return bool(self._chat_template or getattr(self.original, "chat_template", None))

    def use_chat_template(self, template: str) -> None:
        self._chat_template = template

    def apply_chat_template(self, messages: list[Any], **options: Any) -> str:
        return self.spell_chat(messages, **options)

    def spell_chat(self, messages: list[Any], **options: Any) -> str:
        """The released name of `apply_chat_template`. Users' back ends may call it or override it."""
        return str(
            self.original.apply_chat_template(messages, chat_template=self._chat_template, tokenize=False, **options)
        )

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        if self._fast is None:
            return list(self.original.encode(text, add_special_tokens=add_special_tokens, verbose=False))
        # Unlike `encode`, the batch call releases the interpreter lock, so the step loop keeps running.
        return list(self._fast.encode_batch([text], add_special_tokens=add_special_tokens)[0].ids)

    def offsets(self, text: str, *, add_special_tokens: bool) -> list[list[int]] | None:
        """Where each token starts and ends, in characters. A tokenizer that is written in Python cannot tell."""
        if self._fast is None:
            return None
        return list(map(list, self._fast.encode_batch([text], add_special_tokens=add_special_tokens)[0].offsets))

    def pieces(self, ids: list[int]) -> list[str]:
        """The tokens as the vocabulary spells them."""
        if self._fast is None:
            return list(self.original.convert_ids_to_tokens(ids))
        return [self._fast.id_to_token(id) or "" for id in ids]

    def decode(self, ids: Sequence[int]) -> str:
        """Special tokens are kept, and spaces are not tidied: that would rewrite text already sent."""
        if self._fast is None:
            return str(self.original.decode(ids, clean_up_tokenization_spaces=False))
        return str(self._fast.decode(ids, skip_special_tokens=False))
