"""Drafts with a smaller model. It has a cache of its own, and prefills a sequence only once asked for a draft."""

from dataclasses import dataclass, field

from ..backend import Backend, Drafter, Result
from ..sampler import Sampler
from ..sequence import Chunk, Sequence

MAX_CHUNK = 64  # tokens to prefill in one step, so that a long prompt makes no long pause


@dataclass
class DraftState:
    tokens: list[int] = field(default_factory=list)  # those in the cache; the last may be rejected draft tokens
    verified: int = 0  # how many of them are known to be the sequence's own
    blocks: list[int] = field(default_factory=list)


class DraftModel(Drafter):
    first_estimate = 0.7

    def __init__(self, backend: Backend, cost: float, vocabulary_size: int) -> None:
        """`vocabulary_size` is the main model's: either's may be padded further."""
        self.backend, self.cost = backend, cost
        self._vocabulary_size = min(vocabulary_size, backend.capacity.vocabulary_size)
        self._free = list(range(backend.capacity.blocks))[::-1]
        self._states: dict[int, DraftState] = {}

    def propose(self, sequence: Sequence, sampler: Sampler, count: int) -> list[int]:
        state, tokens = self._states.setdefault(sequence.id, DraftState()), sequence.tokens
        common = min(len(state.tokens), len(tokens) - 1)
        known = next((at for at in range(state.verified, common) if state.tokens[at] != tokens[at]), common)
        del state.tokens[known:]
        new = tokens[known : known + min(MAX_CHUNK, self.backend.capacity.prefill_tokens)]
        if max(new) >= self._vocabulary_size or not self._reserve(state, len(tokens) + count):
            return []
        state.verified = known + len(new)
        result = self._forward(sequence.id, state, new)
        if state.verified < len(tokens):
            return []
        # With the request's own noise, a model that resembles the main one samples the same tokens.
        forked = None if sampler.takes_the_best else sampler.fork()
        draft: list[int] = []
        while (token := self._choose(result, forked)) is not None:
            draft.append(token)
            if len(draft) == count:
                break
            result = self._forward(sequence.id, state, [token])
        return draft

    def _reserve(self, state: DraftState, length: int) -> bool:
        missing = -(-length // self.backend.capacity.block_size) - len(state.blocks)
        if length > self.backend.capacity.max_length or missing > len(self._free):
            return False
        state.blocks += [self._free.pop() for _ in range(missing)]
        return True

    def _forward(self, sequence_id: int, state: DraftState, tokens: list[int]) -> Result:
        self.backend.submit([Chunk(sequence_id, tokens, len(state.tokens), state.blocks, 1)])
        state.tokens += tokens
        (result,) = self.backend.collect()
        return result

    def _choose(self, result: Result, sampler: Sampler | None) -> int | None:
        if result.logits is None:
            return None
        if sampler is None:
            token = result.best[0] if result.best else int(result.logits[-1].argmax())
        else:
            sampler.accept(token := sampler.choose(result.logits[-1]))
        return token if token < self._vocabulary_size else None

    def release(self, sequence_id: int) -> None:
        if state := self._states.pop(sequence_id, None):
            self._free += state.blocks

    def set_threads(self, threads: int) -> None:
        self.backend.set_threads(threads)
