"""What a client knows of the swarm, kept fresh in the background so that no request waits for a lookup."""

import asyncio
import contextlib
import logging
import time
from collections import Counter
from collections.abc import Collection, Iterable
from typing import Protocol

from torch import Tensor

from ...metadata.architectures import Config
from ...metadata.petals import SIGNATURE, block_count, is_misread, signature
from ...metadata.swarm import Leg, ServerInfo, cheapest_route, format_spans, gaps
from ...protocol.control import Coverage, SwarmServer

log = logging.getLogger(__name__)

SURVEY_INTERVAL, URGENT_INTERVAL, SURVEY_TIMEOUT = 10.0, 0.5, 120.0
# For estimating a step's time, as Petals does.
HOP_SECONDS, BLOCKS_PER_SECOND = 0.018, 300.0
SUSPICION, SUSPECT_SECONDS = 60.0, 10.0  # how long a server that failed comes last, and by how much
ROOM_POLL = 1.0  # Other clients free their share of a cache without telling us.


class SwarmError(Exception):
    """A request cannot go on, for the reason that the message gives."""


class Unreachable(SwarmError):
    pass


class HopError(Exception):
    def __init__(self, holder: ServerInfo, what: str = "") -> None:
        super().__init__(f"server {holder} {what}")
        self.peer = holder.peer


class ServerFailed(HopError):
    pass


class CacheFull(HopError):
    pass


class TooLong(HopError):
    def __init__(self, holder: ServerInfo, limit: int) -> None:
        super().__init__(holder)
        self.limit = limit


class Hop(Protocol):
    """An inference session on one server. Its first step, which may have no tokens, reserves its cache."""

    async def step(self, states: Tensor) -> Tensor: ...
    async def close(self) -> None: ...


class Network(Protocol):
    async def join(self) -> None: ...
    async def models(self) -> dict[str, int]: ...
    async def holders(self, prefix: str, blocks: int, known: Iterable[ServerInfo] = ()) -> list[ServerInfo]: ...
    def hop(self, prefix: str, leg: Leg, length: int) -> Hop: ...


class Swarm:
    """For use on one event loop. Only `trouble` and `coverage` may be read from elsewhere."""

    def __init__(self, network: Network, prefix: str, config: Config, route_timeout: float) -> None:
        self.network, self.prefix, self.blocks = network, prefix, block_count(config)
        self.trouble: str | None = None
        self.coverage = Coverage(prefix, self.blocks, [])
        self.limits: dict[str, int] = {}  # the longest session of each server that has told us
        self.sessions: Counter[str] = Counter()  # ours, on each server
        self.line = asyncio.Lock()  # of those who wait for room, in the order in which they came
        self._config, self._route_timeout = config, route_timeout
        self._holders: list[ServerInfo] = []
        self._hint = ""
        self._surveyed_from = 0.0
        self._failed_at: dict[str, float] = {}
        self._no_route_since: float | None = None
        self._doubt, self._surveyed, self._freed = asyncio.Event(), asyncio.Event(), asyncio.Event()

    async def watch(self) -> None:
        while True:
            await asyncio.sleep(URGENT_INTERVAL)
            if not self.trouble:
                await _wait(self._doubt, SURVEY_INTERVAL)
            await self.survey()

    async def survey(self) -> None:
        self._doubt.clear()
        started = time.monotonic()
        try:
            async with asyncio.timeout(SURVEY_TIMEOUT):
                objections, self._hint = await self._look()
        except Exception as error:
            objections, self._hint = {}, f"; {str(error) or 'the swarm does not answer'}"
        self._holders = [holder for holder, objection in objections.items() if not objection]
        servers = [SwarmServer(one.peer, one.start, one.end, one.round_trip, why) for one, why in objections.items()]
        self.coverage = Coverage(self.prefix, self.blocks, servers)
        self._surveyed_from = started
        self._failed_at = {peer: at for peer, at in self._failed_at.items() if at > started - SUSPICION}
        trouble = self._describe_gaps(self._holders)
        if trouble != self.trouble:
            log.log(logging.WARNING if trouble else logging.INFO, "%s", trouble or "Every block has a server again")
        self.trouble = trouble
        self._surveyed.set()

    async def _look(self) -> tuple[dict[ServerInfo, str | None], str]:
        """Each server with what speaks against using it, and a remark on why there are not more to use."""
        hint = ""
        if self.trouble:
            try:
                await self.network.join()
            except Unreachable as error:  # The servers that we know may still do.
                hint = f"; {error}"
        models, found = await asyncio.gather(
            self.network.models(), self.network.holders(self.prefix, self.blocks, self._holders)
        )
        online = [holder for holder in found if holder.state == "online"]
        objections = {holder: self._objection(holder, models) for holder in found}
        if passed_over := next((holder for holder in online if objections[holder]), None):
            hint += f"; server {passed_over} is not used, since {objections[passed_over]}"
        elif models and self.prefix not in models:
            hint += f"; the swarm has {', '.join(sorted(map(str, models))[:10])} (option.dht_prefix)"
        return objections, hint

    def _objection(self, holder: ServerInfo, models: dict[str, int]) -> str | None:
        """A server of another model, or one that misreads ours, would give wrong text and no error."""
        if holder.state != "online":
            return f"it is {holder.state}"
        if (holder.name or "").startswith(SIGNATURE):
            return None if holder.name == signature(self._config) else "it runs another model"
        if models.get(self.prefix, self.blocks) != self.blocks:
            return f"it runs a model of {models[self.prefix]} blocks"
        if is_misread(self._config):
            return "stock Petals ignores this checkpoint's rope_parameters; start it with `rollserve swarm join`"
        return None

    def _describe_gaps(self, holders: list[ServerInfo]) -> str | None:
        if not (missing := gaps(holders, self.blocks)):
            return None
        spans = format_spans(missing)
        return f"no server of the swarm holds blocks {spans} of the {self.blocks} of {self.prefix}{self._hint}"

    def blame(self, failure: ServerFailed) -> None:
        """The server is not used until a later survey finds it alive."""
        if self._failed_at.get(failure.peer, 0) <= self._surveyed_from:
            log.warning("Rerouting: %s", failure)
        self._failed_at[failure.peer] = time.monotonic()
        self._doubt.set()

    def _usable(self) -> list[ServerInfo]:
        return [holder for holder in self._holders if self._failed_at.get(holder.peer, 0) <= self._surveyed_from]

    def _cost(self, leg: Leg) -> float:
        holder = leg.holder
        work = HOP_SECONDS + (holder.end - leg.start) / (holder.blocks_per_second or BLOCKS_PER_SECOND)
        suspicion = SUSPECT_SECONDS * (holder.peer in self._failed_at)
        return (holder.round_trip or 0) + work * (1 + self.sessions[holder.peer]) + suspicion

    def route(self, length: int = 0, avoid: Collection[str] = ()) -> list[Leg] | None:
        able = [one for one in self._usable() if one.peer not in avoid and self.limits.get(one.peer, length) >= length]
        return cheapest_route(able, self.blocks, self._cost)

    async def wait_for_route(self, length: int, since: float) -> list[Leg]:
        """Those who wait behind one another share one `route_timeout`, each from the time at which it came."""
        while not (route := self.route(length)):
            if self.route():
                limit = max(limit for limit in self.limits.values() if limit < length)
                raise SwarmError(f"{length} tokens are too many for the swarm, whose servers allow a request {limit}")
            self._no_route_since = self._no_route_since or time.monotonic()
            left = max(since, self._no_route_since) + self._route_timeout - time.monotonic()
            if left <= 0:
                waited = f"gave up after {self._route_timeout:g} s (option.route_timeout)"
                raise SwarmError(f"{waited}: {self._describe_gaps(self._usable())}")
            self._surveyed.clear()
            await _wait(self._surveyed, left)
        self._no_route_since = None
        return route

    def note_room(self) -> None:
        self._freed.set()

    async def wait_for_room(self) -> None:
        await _wait(self._freed, ROOM_POLL)
        self._freed.clear()


async def _wait(event: asyncio.Event, seconds: float) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
