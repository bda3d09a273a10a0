"""Guesses with a smaller model, which has a cache of its own and reads a sequence only once it is asked about it."""

from dataclasses import dataclass, field

from ..backend import Backend, Result
from ..sampler import Sampler
from ..sequence import Chunk, Sequence
from .speculator import Drafter

READ_AT_ONCE = 64  # so that a long prompt makes no long pause


@dataclass
class DraftState:
    tokens: list[int] = field(default_factory=list)  # those in the cache; the last may be wrong guesses
    sure: int = 0
    blocks: list[int] = field(default_factory=list)


class DraftModel(Drafter):
    first_estimate = 0.7

    def __init__(self, backend: Backend, cost: float, vocabulary_size: int) -> None:
        """`vocabulary_size` is the main model's: either's may be padded further."""
        self.backend, self.cost = backend, cost
        self._vocabulary_size = min(vocabulary_size, backend.capacity.vocabulary_size)
        self._free = list(range(backend.capacity.blocks))[::-1]
        self._readings: dict[int, DraftState] = {}

    def propose(self, sequence: Sequence, sampler: Sampler, count: int) -> list[int]:
        reading, tokens = self._readings.setdefault(sequence.id, DraftState()), sequence.tokens
        agreed = min(len(reading.tokens), len(tokens) - 1)
        known = next((at for at in range(reading.sure, agreed) if reading.tokens[at] != tokens[at]), agreed)
        del reading.tokens[known:]
        unread = tokens[known : known + min(READ_AT_ONCE, self.backend.capacity.prefill_tokens)]
        if max(unread) >= self._vocabulary_size or not self._reserve(reading, len(tokens) + count):
            return []
        reading.sure = known + len(unread)
        result = self._read(sequence.id, reading, unread)
        if reading.sure < len(tokens):
            return []
        # With the request's own noise, a model that resembles the main one draws the same tokens.
        rehearsal = None if sampler.takes_the_best else sampler.fork()
        draft: list[int] = []
        while (token := self._choose(result, rehearsal)) is not None:
            draft.append(token)
            if len(draft) == count:
                break
            result = self._read(sequence.id, reading, [token])
        return draft

    def _reserve(self, reading: DraftState, length: int) -> bool:
        missing = -(-length // self.backend.capacity.block_size) - len(reading.blocks)
        if length > self.backend.capacity.max_length or missing > len(self._free):
            return False
        reading.blocks += [self._free.pop() for _ in range(missing)]
        return True

    def _read(self, sequence_id: int, reading: DraftState, tokens: list[int]) -> Result:
        self.backend.submit([Chunk(sequence_id, tokens, len(reading.tokens), reading.blocks, 1)])
        reading.tokens += tokens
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
        if reading := self._readings.pop(sequence_id, None):
            self._free += reading.blocks

    def set_threads(self, threads: int) -> None:
        self.backend.set_threads(threads)
