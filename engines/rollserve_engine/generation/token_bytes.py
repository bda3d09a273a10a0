"""The bytes that a token stands for, which a tokenizer's `decode` loses where they are part of a character."""

import json
import re
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

REPLACEMENT = "\ufffd"
BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
# A byte-level vocabulary writes a printable byte as itself, and the others, in order, as the characters from 256 on.
UNPRINTABLE = [*range(33), *range(127, 161), 173]
PRINTED_BYTES = dict(enumerate(UNPRINTABLE, 256))


def _byte_level(piece: str) -> bytes:
    try:
        return piece.translate(PRINTED_BYTES).encode("latin-1")
    except UnicodeEncodeError:  # an added token, which is written as it is
        return piece.encode()


def _sentencepiece(piece: str) -> bytes:
    return piece.replace("\u2581", " ").encode()


def _with_byte_fallback(piece: str) -> bytes:
    return bytes.fromhex(byte[1]) if (byte := BYTE_TOKEN.fullmatch(piece)) else _sentencepiece(piece)


def _steps(decoder: dict[str, Any]) -> Iterator[str]:
    yield decoder["type"]
    for inner in decoder.get("decoders", ()):
        yield from _steps(inner)


def _piece_decoder(decoder: Any) -> Callable[[str], bytes] | None:
    try:
        steps = set(_steps(json.loads(decoder.__getstate__())))
    except Exception:  # There is none, or it is written in Python and cannot be serialized.
        return None
    if "ByteLevel" in steps:
        return _byte_level
    if "ByteFallback" in steps:
        return _with_byte_fallback
    return _sentencepiece if steps & {"Metaspace", "Replace"} else None


class TokenBytes:
    """They are `known` for the byte-level and SentencePiece tokenizers of the `tokenizers` library."""

    def __init__(self, backend_tokenizer: Any) -> None:
        self._tokenizer = backend_tokenizer
        self._to_bytes = _piece_decoder(getattr(backend_tokenizer, "decoder", None))
        self.known = self._to_bytes is not None
        self.partial = cache(self._partial)

    def of(self, token_id: int) -> bytes:
        """Empty for the rows that pad a model's vocabulary."""
        assert self._to_bytes
        return self._to_bytes(self._tokenizer.id_to_token(token_id) or "")

    def _partial(self, token_id: int) -> bytes | None:
        """The bytes of a token that `decode` cannot be trusted with, and None for any other.

        That includes all of byte fallback's tokens: one broken character makes their whole run unreadable.
        """
        if not self.known:
            return None
        data, piece = self.of(token_id), self._tokenizer.id_to_token(token_id) or ""
        is_byte = len(data) == 1 and BYTE_TOKEN.fullmatch(piece)
        return data if is_byte or REPLACEMENT in data.decode(errors="replace") else None
