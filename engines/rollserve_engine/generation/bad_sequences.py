"""`bad_sequences`: which tokens would complete a forbidden string, however the text is cut into tokens.

A set of tokens is an integer with a bit for each id, so a step costs the same whether it bans ten or half of them.
"""

import re
from bisect import bisect_left
from collections.abc import Iterable
from functools import lru_cache
from itertools import takewhile

from ..protocol.sampling_params import SamplingParams
from .tokenizer import Tokenizer

CACHED_MASKS = 512


def _spellings(tokenizer: Tokenizer, size: int) -> list[bytes]:
    if tokenizer.token_bytes.known:
        return [tokenizer.token_bytes.of(id) for id in range(size)]
    # After another token, since a decoder may drop the space with which a text begins.
    before = tokenizer.encode("a", add_special_tokens=False)
    start = len(tokenizer.decode(before))

    def spell(id: int) -> bytes:
        try:
            return tokenizer.decode([*before, id])[start:].encode()
        except (LookupError, TypeError, ValueError):  # a row that pads the model's vocabulary
            return b""

    return [spell(id) for id in range(size)]


class TokenIndex:
    """Finds a vocabulary's tokens by their bytes."""

    def __init__(self, tokenizer: Tokenizer, size: int) -> None:
        self.spellings, self.mask_bytes = _spellings(tokenizer, size), -(-size // 8)
        self._sorted = sorted(range(size), key=self.spellings.__getitem__)
        self.starting_with = lru_cache(CACHED_MASKS)(self._starting_with)
        self.containing = lru_cache(CACHED_MASKS)(self._containing)

    def mask(self, ids: Iterable[int]) -> int:
        bits = bytearray(self.mask_bytes)
        for id in ids:
            bits[id >> 3] |= 1 << (id & 7)
        return int.from_bytes(bits, "little")

    def _starting_with(self, start: bytes) -> int:
        first = bisect_left(self._sorted, start, key=self.spellings.__getitem__)
        ids = (self._sorted[place] for place in range(first, len(self._sorted)))
        return self.mask(takewhile(lambda id: self.spellings[id].startswith(start), ids))

    def _containing(self, sequences: frozenset[bytes]) -> int:
        search = re.compile(b"|".join(map(re.escape, sequences))).search
        return self.mask(id for id, spelling in enumerate(self.spellings) if search(spelling))


_index_of = lru_cache(1)(TokenIndex)


class BadSequences:
    """Follows one text. Making one searches the vocabulary, unless that was done for the same strings lately."""

    def __init__(self, parameters: SamplingParams, tokenizer: Tokenizer, vocabulary_size: int) -> None:
        self._index = index = _index_of(tokenizer, vocabulary_size)
        self._sequences = frozenset(text.encode() for text in parameters.bad_sequences)
        self.mask_bytes = index.mask_bytes
        # A special token that the text leaves out joins what is on either side of it. Only its whole name bans it.
        special = (id for id in tokenizer.special_ids if id < vocabulary_size and parameters.skip_special_tokens)
        markers = {marker.encode() for marker in parameters.markers}
        self._skipped = {id for id in special if index.spellings[id] not in markers}
        self._exempt = index.mask(id for id in self._skipped if index.spellings[id] not in self._sequences)
        self._everything = (1 << vocabulary_size) - 1
        self._always = index.containing(self._sequences)
        self._rests: set[bytes] = set()  # what is missing of each sequence whose beginning the text ends with

    def add(self, token_id: int) -> None:
        if token_id in self._skipped:
            return
        piece = self._index.spellings[token_id]
        self._rests = {rest[len(piece) :] for rest in self._rests if rest.startswith(piece) and rest != piece}
        for sequence in self._sequences:
            lengths = range(1, min(len(piece) + 1, len(sequence)))
            self._rests.update(sequence[length:] for length in lengths if piece.endswith(sequence[:length]))

    @property
    def allowed(self) -> int:
        banned = self._always
        for rest in self._rests:
            banned |= self._index.starting_with(rest)
        return self._everything & ~banned | self._exempt
