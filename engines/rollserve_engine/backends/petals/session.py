"""One request's way through the swarm. When a server fails, it takes another route and computes its tokens again."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable
from enum import Enum, auto

from torch import Tensor

from ...metadata.swarm import Leg
from .swarm import CacheFull, Hop, HopError, ServerFailed, Swarm, SwarmError, TooLong

STRIKES = 3  # of one server, on one step
# A server sets aside a session's whole cache at the start, and a chat with no limit may ask for the model's context.
FIRST_OUTPUT_TOKENS = 1024


class SessionState(Enum):
    STEPPING = auto()
    QUEUED = auto()  # for room in the servers' caches
    ROUTING = auto()  # or computing its tokens again; each part of that has its own time limit


class InferenceSession:
    def __init__(
        self, swarm: Swarm, embed: Callable[[list[int]], Tensor], prompt_length: int, max_length: int, chunk: int
    ) -> None:
        self.state = SessionState.STEPPING
        self._swarm, self._embed, self._chunk = swarm, embed, chunk
        self._prompt_length, self._max_length = prompt_length, max_length
        self._tokens: list[int] = []
        self._hops: list[tuple[str, Hop]] = []
        self._reserved = 0

    async def step(self, tokens: list[int]) -> Tensor:
        """The last block's output for these further tokens. Raises SwarmError."""
        strikes: Counter[str] = Counter()
        began, start = time.monotonic(), len(self._tokens)
        self._tokens += tokens
        while True:
            try:
                if len(self._tokens) > self._reserved:
                    await self._open(began)
                    for first in range(0, start, self._chunk):
                        await self._compute(self._tokens[first : min(start, first + self._chunk)])
                states = await self._compute(tokens)
            except HopError as failure:
                self.state = SessionState.ROUTING
                await self.close()
                if isinstance(failure, ServerFailed):
                    self._swarm.blame(failure)
                strikes[failure.peer] += 1
                if strikes[failure.peer] == STRIKES:
                    raise SwarmError(f"gave up after {STRIKES} tries: {failure}") from failure
            else:
                self.state = SessionState.STEPPING
                return states

    async def close(self) -> None:
        if self._reserved:
            self._swarm.note_room()
        hops, self._hops, self._reserved = self._hops, [], 0
        self._swarm.sessions.subtract(peer for peer, _ in hops)
        for _, hop in hops:
            await hop.close()

    async def _compute(self, tokens: list[int]) -> Tensor:
        states = self._embed(tokens)
        for _, hop in self._hops:
            states = await hop.step(states)
        return states

    async def _open(self, began: float) -> None:
        await self.close()
        self.state = SessionState.ROUTING
        if not self._swarm.line.locked() and await self._reserve(began):
            return
        self.state = SessionState.QUEUED
        async with self._swarm.line:
            while not await self._reserve(began):
                await self._swarm.wait_for_room()
        self.state = SessionState.ROUTING

    async def _reserve(self, began: float) -> bool:
        """On all the servers of a route or on none, so that no two requests each hold what the other waits for."""
        least = max(self._prompt_length, len(self._tokens))
        wanted = min(self._max_length, least + max(FIRST_OUTPUT_TOKENS, least - self._prompt_length))
        full: set[str] = set()
        while route := self._swarm.route(least, full) if full else await self._swarm.wait_for_route(least, began):
            length = min(self._swarm.limits.get(leg.holder.peer, wanted) for leg in route)
            refusals = await self.try_route(route, min(wanted, length))
            if not refusals:
                return True
            full.update(refusal.peer for refusal in refusals if isinstance(refusal, CacheFull))
        return False

    async def try_route(self, route: list[Leg], length: int) -> list[HopError]:
        """Holds room for `length` tokens, or gives the refusals."""
        self._hops = [(leg.holder.peer, self._swarm.network.hop(self._swarm.prefix, leg, length)) for leg in route]
        self._swarm.sessions.update(peer for peer, _ in self._hops)
        outcomes = await asyncio.gather(*(hop.step(self._embed([])) for _, hop in self._hops), return_exceptions=True)
        refusals: list[HopError] = []
        for outcome in outcomes:
            if isinstance(outcome, TooLong) and outcome.limit < length:
                self._swarm.limits[outcome.peer] = outcome.limit
                refusals.append(outcome)
            elif isinstance(outcome, CacheFull):
                refusals.append(outcome)
            elif isinstance(outcome, BaseException):
                raise outcome
        if refusals:
            await self.close()
        else:
            self._reserved = length
        return refusals
