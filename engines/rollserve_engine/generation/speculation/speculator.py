"""Guesses a sequence's next tokens, so that one step can check several.

A guess is kept only where the sampler picks that very token, so the text is what it would have been.
"""

from abc import ABC, abstractmethod
from array import array
from collections.abc import Collection
from dataclasses import dataclass
from itertools import accumulate, cycle, islice

from ..sampler import Sampler
from ..sequence import Sequence

# What one more row adds to a small step, which is bound by reading the weights.
ROW_COST = 0.07
MIN_GAIN = 1.05
MEMORY = 0.85  # how much of a record outlasts one more draft
FORGETTING = 0.97  # the same for a step without one, so that a drafter that has missed is tried again


class Drafter(ABC):
    cost = 0.0  # of guessing one token, as a share of a step
    first_estimate = 0.5  # of the chance that a guess is right

    @abstractmethod
    def propose(self, sequence: Sequence, sampler: Sampler, count: int) -> list[int]:
        """Up to `count` tokens. It must leave the sampler as it is."""

    @abstractmethod
    def release(self, sequence_id: int) -> None: ...

    def set_threads(self, threads: int) -> None:  # noqa: B027 - only a model cares
        """As the main model's change."""


class PromptLookup(Drafter):
    """What followed when the last few tokens were last seen, in the prompt or the output."""

    LENGTHS = (6, 3)

    def __init__(self) -> None:
        self._texts: dict[int, bytearray] = {}  # as bytes, which C searches faster than Python could keep an index

    def propose(self, sequence: Sequence, sampler: Sampler, count: int) -> list[int]:
        text, width = self._texts.setdefault(sequence.id, bytearray()), array("I").itemsize
        text += array("I", sequence.tokens[len(text) // width :]).tobytes()
        for length in self.LENGTHS:
            ending, end = text[-length * width :], len(text) - width
            while (found := text.rfind(ending, 0, end)) > 0 and found % width:
                end = found + len(ending) - 1
            if found >= 0:
                start = found // width + length
                # A match that runs into the present is a repetition, and may go on.
                return list(islice(cycle(sequence.tokens[start : start + count]), count))
        return []

    def release(self, sequence_id: int) -> None:
        self._texts.pop(sequence_id, None)


@dataclass
class AcceptanceRate:
    """How one drafter has fared on one sequence, lately."""

    drafter: Drafter
    hits: float = 0.0
    tries: float = 0.0

    def best_length(self, most: int, sequences: int) -> int:
        """A draft helps one sequence, and delays them all."""
        chance = (self.hits + self.drafter.first_estimate) / (self.tries + 1)
        cost = (ROW_COST + self.drafter.cost) * sequences
        gains = accumulate(chance**length for length in range(1, most + 1))
        speeds = [(1 + gain) / (1 + length * cost) for length, gain in enumerate(gains, 1)]
        return speeds.index(max(speeds)) + 1 if max(speeds, default=0) > MIN_GAIN else 0

    def fade(self, factor: float) -> None:
        self.hits, self.tries = self.hits * factor, self.tries * factor


class Speculator:
    def __init__(self, drafters: Collection[Drafter]) -> None:
        """The first of `drafters` that has a guess is taken."""
        self._drafters = drafters
        self._records: dict[int, list[AcceptanceRate]] = {}
        self._being_checked: dict[int, AcceptanceRate] = {}

    def propose(self, sequence: Sequence, sampler: Sampler, most: int, sequences: int) -> list[int]:
        if sequence.id not in self._records:
            self._records[sequence.id] = list(map(AcceptanceRate, self._drafters))
        for record in self._records[sequence.id]:
            count = record.best_length(most, sequences)
            if count and (draft := record.drafter.propose(sequence, sampler, count)):
                self._being_checked[sequence.id] = record
                return draft
            record.fade(FORGETTING)
        return []

    def learn(self, sequence_id: int, accepted: int, drafted: int) -> None:
        """Guesses after the first wrong one were never tried."""
        record = self._being_checked.pop(sequence_id)
        record.fade(MEMORY)
        record.hits += accepted
        record.tries += min(drafted, accepted + 1)

    def release(self, sequence_id: int) -> None:
        self._records.pop(sequence_id, None)
        self._being_checked.pop(sequence_id, None)
        for drafter in self._drafters:
            drafter.release(sequence_id)
