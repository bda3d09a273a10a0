"""One sequence's session with the swarm. When a server fails, it takes another route and computes its tokens again."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable
from enum import Enum, auto

from torch import Tensor

from ...metadata.swarm import RemoteSpan
from .swarm import CacheFull, Hop, HopError, ServerFailed, Swarm, SwarmError, TooLong

MAX_TRIES = 3  # failures of one server, on one step
# A server reserves a session's whole cache at the start, and a chat with no limit may ask for the model's context.
FIRST_OUTPUT_TOKENS = 1024


class SessionState(Enum):
    STEPPING = auto()
    QUEUED = auto()  # for room in the servers' caches
    ROUTING = auto()  # or computing its tokens again; each part of that has its own time limit


class InferenceSession:
    def __init__(
        self,
        swarm: Swarm,
        embed: Callable[[list[int], int], Tensor],
        prompt_length: int,
        max_length: int,
        chunk_size: int,
    ) -> None:
        self.state = SessionState.STEPPING
        self._swarm, self._embed, self._chunk_size = swarm, embed, chunk_size
        self._prompt_length, self._max_length = prompt_length, max_length
        self._tokens: list[int] = []
        self._hops: list[tuple[str, Hop]] = []
        self._reserved, self._long_rope = 0, False
        # Of its route. These may be read from another thread.
        self.rewinds = False
        self.network_share = 0.0  # of its last step's time
        self._round_trips = 0.0

    async def step(self, tokens: list[int], start: int, long_rope: bool = False) -> Tensor:
        """The last block's output for these tokens, which replace any from `start` on. Raises SwarmError."""
        failures: Counter[str] = Counter()
        began, self._long_rope = time.monotonic(), long_rope
        if start < len(self._tokens) and not self.rewinds:  # The route has changed under a draft.
            await self.close()
        self._tokens[start:] = tokens
        while True:
            try:
                if len(self._tokens) > self._reserved:
                    await self._open(began)
                    for first in range(0, start, self._chunk_size):
                        await self._compute(self._tokens[first : min(start, first + self._chunk_size)], first)
                states = await self._compute(tokens, start)
            except HopError as failure:
                self.state = SessionState.ROUTING
                await self.close()
                if isinstance(failure, ServerFailed):
                    self._swarm.on_failure(failure)
                failures[failure.peer] += 1
                if failures[failure.peer] == MAX_TRIES:
                    raise SwarmError(f"gave up after {MAX_TRIES} tries: {failure}") from failure
            else:
                self.state = SessionState.STEPPING
                return states

    async def close(self) -> None:
        if self._reserved:
            self._swarm.notify_room()
        hops, self._hops, self._reserved = self._hops, [], 0
        self._swarm.sessions.subtract(peer for peer, _ in hops)
        for _, hop in hops:
            await hop.close()

    async def _compute(self, tokens: list[int], start: int) -> Tensor:
        states, began = self._embed(tokens, start), time.perf_counter()
        for _, hop in self._hops:
            states = await hop.step(states, start, self._long_rope)
        self.network_share = min(1.0, self._round_trips / (time.perf_counter() - began))
        return states

    async def _open(self, began: float) -> None:
        await self.close()
        self.state = SessionState.ROUTING
        if not self._swarm.admission.locked() and await self._reserve(began):
            return
        self.state = SessionState.QUEUED
        async with self._swarm.admission:
            while not await self._reserve(began):
                await self._swarm.wait_for_room()
        self.state = SessionState.ROUTING

    async def _reserve(self, began: float) -> bool:
        """On all the servers of a route or on none, so that no two requests each hold what the other waits for."""
        needed = max(self._prompt_length, len(self._tokens))
        wanted = min(self._max_length, needed + max(FIRST_OUTPUT_TOKENS, needed - self._prompt_length))
        full: set[str] = set()
        while route := self._swarm.route(needed, full) if full else await self._swarm.wait_for_route(needed, began):
            length = min(self._swarm.limits.get(span.server.peer, wanted) for span in route)
            rejections = await self.try_route(route, min(wanted, length))
            if not rejections:
                return True
            full.update(rejection.peer for rejection in rejections if isinstance(rejection, CacheFull))
        return False

    async def try_route(self, route: list[RemoteSpan], length: int) -> list[HopError]:
        """Reserve cache for `length` tokens on each server, or return the errors of those that will not."""
        self._hops = [(span.server.peer, self._swarm.network.hop(self._swarm.prefix, span, length)) for span in route]
        self._swarm.sessions.update(peer for peer, _ in self._hops)
        outcomes = await asyncio.gather(
            *(hop.step(self._embed([], 0)) for _, hop in self._hops), return_exceptions=True
        )
        rejections: list[HopError] = []
        for outcome in outcomes:
            if isinstance(outcome, TooLong) and outcome.limit < length:
                self._swarm.limits[outcome.peer] = outcome.limit
                rejections.append(outcome)
            elif isinstance(outcome, CacheFull):
                rejections.append(outcome)
            elif isinstance(outcome, BaseException):
                raise outcome
        if rejections:
            await self.close()
        else:
            self._reserved, self.rewinds = length, all(span.server.rewinds for span in route)
            self._round_trips = sum(span.server.round_trip or 0 for span in route)
        return rejections
