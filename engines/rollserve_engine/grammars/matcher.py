"""llguidance's matcher over a model's vocabulary: the bytes that each token stands for, and the masks that follow."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

from llguidance import LLMatcher, LLTokenizer

from ..generation.backend import Backend
from ..generation.guide import GrammarError, Mask
from ..generation.tokenizer import Tokenizer
from .bindings import SPECIAL, build_ll_tokenizer, error_of, start_matcher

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


def _piece_decoder(tokenizer: Tokenizer) -> Callable[[str], bytes]:
    decoder = getattr(getattr(tokenizer.original, "backend_tokenizer", None), "decoder", None)
    steps = set(_steps(json.loads(decoder.__getstate__()))) if decoder else set()
    if "ByteLevel" in steps:
        return _byte_level
    if "ByteFallback" in steps:
        return _with_byte_fallback
    if steps & {"Metaspace", "Replace"}:
        return _sentencepiece
    raise GrammarError(
        "this model's text cannot be constrained: that needs a byte-level or SentencePiece tokenizer in tokenizer.json"
    )


class Vocabulary:
    """Built by us, since llguidance's own reader takes thrice as long, keeps a second tokenizer, and refuses T5's."""

    def __init__(self, backend: Backend) -> None:
        tokenizer, self.size = backend.tokenizer, backend.capacity.vocabulary_size
        if not backend.eos_token_ids:
            raise GrammarError("this model's text cannot be constrained: it has no end-of-text token")
        to_bytes, piece_of = _piece_decoder(tokenizer), tokenizer.original.backend_tokenizer.id_to_token
        special = tokenizer.special_ids | backend.eos_token_ids
        # The rows that pad a model's vocabulary stand for nothing, and so are never allowed.
        tokens = [SPECIAL + b"<%d>" % id if id in special else to_bytes(piece_of(id) or "") for id in range(self.size)]
        self.end_id = min(backend.eos_token_ids)
        self.ll_tokenizer: LLTokenizer = build_ll_tokenizer(tokens, self.end_id)
        markers = special - backend.eos_token_ids
        self.markers = {text: id for text, id in tokenizer.added_ids.items() if id in markers and id < self.size}
        # An encoder-decoder's text follows nothing, and SentencePiece drops the space with which such a text begins.
        self.drops_first_space = backend.capacity.encodes_prompt and any(
            tokens[id].startswith(b" ") and not tokenizer.decode([id]).startswith(" ")
            for id in tokenizer.encode("a", add_special_tokens=False)[:1]
        )


@dataclass
class LlguidanceMatcher:
    inner: LLMatcher
    vocabulary: Vocabulary
    source: str

    @classmethod
    def compile(cls, grammar: str, vocabulary: Vocabulary, source: str) -> Self:
        matcher = cls(start_matcher(grammar, vocabulary.ll_tokenizer), vocabulary, source)
        matcher.advance([]).checked()
        return matcher

    def copy(self, source: str) -> "LlguidanceMatcher":
        return LlguidanceMatcher(self.inner.deep_copy(), self.vocabulary, source)

    def advance(self, token_ids: Sequence[int]) -> Mask:
        for token_id in token_ids:  # One by one, so that a long replay lets the step loop run in between.
            self.inner.consume_token(token_id)
        bits = bytearray(self.inner.compute_bitmask()[: -(-self.vocabulary.size // 8)])
        if self.inner.is_error():
            return Mask(error=f"`{self.source}` cannot be enforced: {error_of(self.inner)}")
        place, bit = divmod(self.vocabulary.end_id, 8)
        may_end = bool(bits[place] >> bit & 1)
        bits[place] &= ~(1 << bit)
        return Mask(bytes(bits), may_end)
