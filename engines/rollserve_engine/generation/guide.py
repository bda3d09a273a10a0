"""Guided decoding: follows one text through its grammar, and says which tokens may come next."""

import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple, Protocol

SLOW_MASK = 0.002  # seconds of CPU time; most masks take a fiftieth of that
COST_DECAY = 0.9  # for each token, of the time that the next mask is expected to take

_mask_pool = ThreadPoolExecutor(1, "masks")  # so slow grammars take one core between them


class GrammarError(Exception):
    """The request's constraint cannot be applied, for the reason given."""


class Mask(NamedTuple):
    bits: bytes = b""  # set for each allowed token id, lowest bit first; `may_end` stands for the end-of-text tokens
    may_end: bool = False
    error: str | None = None

    def checked(self) -> "Mask":
        if self.error:
            raise GrammarError(self.error)
        return self


class Matcher(Protocol):
    def advance(self, token_ids: Sequence[int]) -> Mask:
        """Consume these tokens, and give the mask that follows them. It releases the interpreter lock."""


class Guide:
    """Masks are computed in the step loop while that is quick, and on a side thread for a slow grammar."""

    def __init__(self, matcher: Matcher, earlier: Sequence[int] = ()) -> None:
        self._matcher = matcher
        self.next_mask: Mask | Future[Mask] = matcher.advance(earlier)
        self._cost = 0.0

    @property
    def ready(self) -> bool:
        return isinstance(self.next_mask, Mask) or self.next_mask.done()

    @property
    def mask(self) -> Mask:
        return self.next_mask if isinstance(self.next_mask, Mask) else self.next_mask.result()

    def accept(self, token_id: int) -> None:
        slow = self._cost > SLOW_MASK
        self.next_mask = _mask_pool.submit(self._advance, token_id) if slow else self._advance(token_id)

    def _advance(self, token_id: int) -> Mask:
        start = time.thread_time()
        mask = self._matcher.advance([token_id])
        self._cost = max(time.thread_time() - start, self._cost * COST_DECAY)
        return mask
