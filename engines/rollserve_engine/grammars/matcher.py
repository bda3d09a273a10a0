"""llguidance's matcher, as a `Guide` wants it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from llguidance import LLMatcher

from ..generation.guide import Mask
from .bindings import error_of, start_matcher
from .vocabulary import Vocabulary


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
