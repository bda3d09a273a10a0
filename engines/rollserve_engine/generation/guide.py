"""Follows one text through its grammar, and says which tokens may come next."""

import time
from collections.abc import Iterable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import NamedTuple, Protocol

SLOW_MASK = 0.002  # seconds of a core; most take a fiftieth of that
MEMORY = 0.9  # how much of a slow mask's cost is still expected of the next
LONGEST_WAIT = 0.02  # of an idle step loop, which also has messages to take

_slow_lane = ThreadPoolExecutor(1, "masks")  # so slow grammars take one core between them


class GrammarError(Exception):
    """The request's constraint cannot be applied, for the reason given."""


class Mask(NamedTuple):
    bits: bytes = b""  # one for each token of the model, the lowest first; never those that end a text
    may_end: bool = False
    error: str | None = None

    @property
    def must_end(self) -> bool:
        return self.bits.count(0) == len(self.bits)

    def checked(self) -> "Mask":
        if self.error:
            raise GrammarError(self.error)
        return self


class Matcher(Protocol):
    def advance(self, token_ids: Sequence[int]) -> Mask:
        """Take these tokens, and give the mask that follows them. It releases the interpreter lock."""


def with_bits(bits: bytes, token_ids: Iterable[int]) -> bytearray:
    widened = bytearray(bits)
    for token_id in token_ids:
        widened[token_id // 8] |= 1 << token_id % 8
    return widened


class Guide:
    """A mask is made at once while that is quick. Those of a slow grammar are made beside the step loop."""

    def __init__(self, matcher: Matcher, earlier: Sequence[int] = ()) -> None:
        self._matcher = matcher
        self._next: Mask | Future[Mask] = matcher.advance(earlier)
        self._cost = 0.0

    @property
    def ready(self) -> bool:
        return isinstance(self._next, Mask) or self._next.done()

    @property
    def next(self) -> Mask:
        return self._next if isinstance(self._next, Mask) else self._next.result()

    def accept(self, token_id: int) -> None:
        self._next = _slow_lane.submit(self._advance, token_id) if self._cost > SLOW_MASK else self._advance(token_id)

    def _advance(self, token_id: int) -> Mask:
        start = time.thread_time()
        mask = self._matcher.advance([token_id])
        self._cost = max(time.thread_time() - start, self._cost * MEMORY)
        return mask


def wait_for_any(guides: Sequence[Guide]) -> None:
    wait([guide._next for guide in guides if isinstance(guide._next, Future)], LONGEST_WAIT, FIRST_COMPLETED)
