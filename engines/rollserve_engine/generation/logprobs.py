"""Tokens with their log-probabilities, as a request's events report them."""

from collections.abc import Iterator

from torch import Tensor

from ..protocol.generate import ScoredToken
from .detokenizer import Detokenizer
from .sampler import LOWEST_LOGPROB, Choice, log_probabilities
from .tokenizer import Tokenizer

ROWS_AT_ONCE = 16  # of a prompt's logits, which bounds the memory for their log-softmax


def describe_choice(choice: Choice, tokenizer: Tokenizer, text: Detokenizer) -> ScoredToken:
    """Before the token is pushed."""

    def describe(id: int, logprob: float) -> ScoredToken:
        special, data = id in tokenizer.special_ids, tokenizer.token_bytes.partial(id)
        return ScoredToken(id, text.peek(id), max(logprob, LOWEST_LOGPROB), special, data=data)

    scored = describe(choice.token_id, choice.logprob)
    scored.alternatives = [describe(*alternative) for alternative in choice.alternatives]
    return scored


def _choices(logits: Tensor, token_ids: list[int], alternatives: int) -> Iterator[Choice]:
    for first in range(0, len(token_ids), ROWS_AT_ONCE):
        ids = token_ids[first : first + ROWS_AT_ONCE]
        logprobs = log_probabilities(logits[first : first + len(ids)])
        top = logprobs.topk(min(alternatives, logprobs.shape[1]))
        own = logprobs[list(range(len(ids))), ids].tolist()
        for id, logprob, top_ids, top_logprobs in zip(ids, own, top.indices.tolist(), top.values.tolist(), strict=True):
            yield Choice(id, logprob, list(zip(top_ids, top_logprobs, strict=True)))


class PromptScorer:
    """Scores a prompt as its chunks are computed."""

    def __init__(self, prompt_ids: list[int], tokenizer: Tokenizer, alternatives: int | None) -> None:
        self._ids, self._tokenizer, self._alternatives = prompt_ids, tokenizer, alternatives or 0
        self._text = Detokenizer(tokenizer, [], skip_special_tokens=False)
        self.scored = 0  # how many tokens

    def score(self, logits: Tensor, computed: int) -> list[ScoredToken]:
        """The further tokens that a chunk's logits predict. A preemption makes chunks come again, which give none."""
        tokens, tokenizer = [], self._tokenizer
        if not self.scored:
            first = self._ids[0]
            special, data = first in tokenizer.special_ids, tokenizer.token_bytes.partial(first)
            tokens.append(self._push(ScoredToken(first, self._text.peek(first), None, special, data=data)))
        rows = logits[self.scored - 1 - (computed - len(logits)) :]
        for choice in _choices(rows, self._ids[self.scored : computed + 1], self._alternatives):
            tokens.append(self._push(describe_choice(choice, tokenizer, self._text)))
        return tokens

    def _push(self, token: ScoredToken) -> ScoredToken:
        """A prompt token's `text` is what it completes, so that the texts join to the prompt."""
        self.scored += 1
        own, token.text = token.text, self._text.push(token.token_id)
        if self.scored == len(self._ids):
            token.text += self._text.flush()
        if token.data is None and self._tokenizer.token_bytes.known and own != token.text:
            token.data = own.encode()
        return token
