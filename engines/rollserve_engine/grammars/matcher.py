"""llguidance's matcher over a model's vocabulary: the bytes that each token stands for, and the masks that follow."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from llguidance import LLMatcher, LLTokenizer

from ..generation.backend import Backend
from ..generation.guide import GrammarError, Mask
from .bindings import SPECIAL, build_ll_tokenizer, error_of, start_matcher


class Vocabulary:
    """Built by us, since llguidance's own reader takes thrice as long, keeps a second tokenizer, and refuses T5's."""

    def __init__(self, backend: Backend) -> None:
        tokenizer, self.size = backend.tokenizer, backend.capacity.vocabulary_size
        if not backend.eos_token_ids:
            raise GrammarError("this model's text cannot be constrained: it has no end-of-text token")
        if not tokenizer.token_bytes.known:
            raise GrammarError(
                "this model's text cannot be constrained: "
                "that needs a byte-level or SentencePiece tokenizer in tokenizer.json"
            )
        special = tokenizer.special_ids | backend.eos_token_ids
        # The rows that pad a model's vocabulary stand for nothing, and so are never allowed.
        tokens = [SPECIAL + b"<%d>" % id if id in special else tokenizer.token_bytes.of(id) for id in range(self.size)]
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
