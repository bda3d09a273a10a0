"""What a client knows of the swarm, kept fresh in the background so that no request waits for a lookup."""

import asyncio
import contextlib
import logging
import time
from collections import Counter
from collections.abc import Collection, Iterable
from typing import NamedTuple, Protocol

from torch import Tensor

from ...metadata.petals import SIGNATURE
from ...metadata.swarm import RemoteSpan, ServerInfo, cheapest_route, format_spans, gaps
from ...protocol.control import Coverage, SwarmServer

log = logging.getLogger(__name__)

REFRESH_INTERVAL, RETRY_INTERVAL, REFRESH_TIMEOUT = 10.0, 0.5, 120.0
# For estimating a step's time, as Petals does.
HOP_SECONDS, BLOCKS_PER_SECOND = 0.018, 300.0
PENALTY_DURATION, PENALTY = 60.0, 10.0  # for so many seconds, a server that failed is estimated this much slower
ROOM_POLL = 1.0  # Other clients free their share of a cache without telling us.


class SwarmError(Exception):
    """A request cannot go on, for the reason that the message gives."""


class Unreachable(SwarmError):
    pass


class HopError(Exception):
    def __init__(self, server: ServerInfo, what: str = "") -> None:
        super().__init__(f"server {server} {what}")
        self.peer = server.peer


class ServerFailed(HopError):
    pass


class CacheFull(HopError):
    pass


class TooLong(HopError):
    def __init__(self, server: ServerInfo, limit: int) -> None:
        super().__init__(server)
        self.limit = limit


class Model(NamedTuple):
    """What tells the servers of the client's model from others."""

    blocks: int
    signature: str
    why_not_stock: str | None = None


class Hop(Protocol):
    """An inference session on one server. Its first step, which may have no tokens, reserves its cache.

    A step begins where the last one ended, or earlier if the server rewinds.
    """

    async def step(self, states: Tensor, start: int = 0, long_rope: bool = False) -> Tensor: ...
    async def close(self) -> None: ...


class Network(Protocol):
    async def join(self) -> None: ...
    async def models(self) -> dict[str, int]: ...
    async def find_servers(self, prefix: str, blocks: int, known: Iterable[ServerInfo] = ()) -> list[ServerInfo]: ...
    def hop(self, prefix: str, span: RemoteSpan, length: int) -> Hop: ...


class Swarm:
    """For use on one event loop. Only `trouble` and `coverage` may be read from elsewhere."""

    def __init__(self, network: Network, prefix: str, model: Model, route_timeout: float) -> None:
        self.network, self.prefix, self.blocks = network, prefix, model.blocks
        self.trouble: str | None = None
        self.coverage = Coverage(prefix, self.blocks, [])
        self.limits: dict[str, int] = {}  # the longest session of each server that has told us
        self.sessions: Counter[str] = Counter()  # ours, on each server
        self.admission = asyncio.Lock()  # sessions that wait for room in a cache take it in turn
        self._model, self._route_timeout = model, route_timeout
        self._servers: list[ServerInfo] = []
        self._hint = ""
        self._refresh_started = 0.0
        self._failed_at: dict[str, float] = {}
        self._losses: dict[str, str] = {}  # by peer; kept while blocks are missing, since its record expires
        self._no_route_since: float | None = None
        self._stale, self._refreshed, self._freed = asyncio.Event(), asyncio.Event(), asyncio.Event()

    async def watch(self) -> None:
        while True:
            await asyncio.sleep(RETRY_INTERVAL)
            if not self.trouble:
                await _wait(self._stale, REFRESH_INTERVAL)
            await self.refresh()

    async def refresh(self) -> None:
        self._stale.clear()
        started = time.monotonic()
        try:
            async with asyncio.timeout(REFRESH_TIMEOUT):
                reasons, self._hint = await self._fetch_servers()
        except Exception as error:
            reasons, self._hint = {}, f"; {str(error) or 'the swarm does not answer'}"
        self._servers = [server for server, reason in reasons.items() if not reason]
        listed = [SwarmServer(one.peer, one.start, one.end, one.round_trip, why) for one, why in reasons.items()]
        self.coverage = Coverage(self.prefix, self.blocks, listed)
        self._refresh_started = started
        self._failed_at = {peer: at for peer, at in self._failed_at.items() if at > started - PENALTY_DURATION}
        for server in reasons:
            if server.state == "unreachable":
                self._losses.setdefault(server.peer, f"server {server} does not answer")
            elif self._failed_at.get(server.peer, 0) <= started:
                self._losses.pop(server.peer, None)
        if not gaps(self._usable(), self.blocks):
            self._losses.clear()
        trouble = self._describe_gaps(self._servers)
        if trouble != self.trouble:
            log.log(logging.WARNING if trouble else logging.INFO, "%s", trouble or "Every block has a server again")
        self.trouble = trouble
        self._refreshed.set()

    async def _fetch_servers(self) -> tuple[dict[ServerInfo, str | None], str]:
        """Each server with the reason not to use it, if any, and a hint for the message about missing blocks."""
        hint = ""
        if self.trouble:
            try:
                await self.network.join()
            except Unreachable as error:  # The servers that we know may still answer.
                hint = f"; {error}"
        models, found = await asyncio.gather(
            self.network.models(), self.network.find_servers(self.prefix, self.blocks, self._servers)
        )
        online = [server for server in found if server.state == "online"]
        reasons = {server: self._unsupported_reason(server, models) for server in found}
        if unused := next((server for server in online if reasons[server]), None):
            hint += f"; server {unused} is not used, since {reasons[unused]}"
        elif models and self.prefix not in models:
            hint += f"; the swarm has {', '.join(sorted(map(str, models))[:10])} (option.dht_prefix)"
        return reasons, hint

    def _unsupported_reason(self, server: ServerInfo, models: dict[str, int]) -> str | None:
        """A server of another model, or one that misreads ours, would give wrong text and no error."""
        if server.state != "online":
            return f"it is {server.state}"
        if (server.name or "").startswith(SIGNATURE):
            return None if server.name == self._model.signature else "it runs another model"
        if models.get(self.prefix, self.blocks) != self.blocks:
            return f"it runs a model of {models[self.prefix]} blocks"
        if self._model.why_not_stock:
            return f"{self._model.why_not_stock}; start it with `rollserve swarm join`"
        return None

    def _describe_gaps(self, servers: list[ServerInfo]) -> str | None:
        if not (missing := gaps(servers, self.blocks)):
            return None
        spans, causes = format_spans(missing), "".join(f"; {loss}" for loss in list(self._losses.values())[-3:])
        return f"no server of the swarm holds blocks {spans} of the {self.blocks} of {self.prefix}{causes}{self._hint}"

    def on_failure(self, failure: ServerFailed) -> None:
        """The server is not used until a later refresh finds it alive."""
        if self._failed_at.get(failure.peer, 0) <= self._refresh_started:
            log.warning("Rerouting: %s", failure)
        self._failed_at[failure.peer] = time.monotonic()
        self._losses.setdefault(failure.peer, str(failure))
        self._stale.set()

    def _usable(self) -> list[ServerInfo]:
        return [server for server in self._servers if self._failed_at.get(server.peer, 0) <= self._refresh_started]

    def _cost(self, span: RemoteSpan) -> float:
        server = span.server
        work = HOP_SECONDS + (server.end - span.start) / (server.blocks_per_second or BLOCKS_PER_SECOND)
        penalty = PENALTY * (server.peer in self._failed_at)
        return (server.round_trip or 0) + work * (1 + self.sessions[server.peer]) + penalty

    def route(self, length: int = 0, avoid: Collection[str] = ()) -> list[RemoteSpan] | None:
        candidates = [
            one for one in self._usable() if one.peer not in avoid and self.limits.get(one.peer, length) >= length
        ]
        return cheapest_route(candidates, self.blocks, self._cost)

    async def wait_for_route(self, length: int, since: float) -> list[RemoteSpan]:
        """`route_timeout` runs from `since` or from the loss of the route, so the waits of a queue do not add up."""
        while not (route := self.route(length)):
            if self.route():
                limit = max(limit for limit in self.limits.values() if limit < length)
                raise SwarmError(f"{length} tokens are too many for the swarm, whose servers allow a request {limit}")
            self._no_route_since = self._no_route_since or time.monotonic()
            left = max(since, self._no_route_since) + self._route_timeout - time.monotonic()
            if left <= 0:
                waited = f"gave up after {self._route_timeout:g} s (option.route_timeout)"
                raise SwarmError(f"{waited}: {self._describe_gaps(self._usable())}")
            self._refreshed.clear()
            await _wait(self._refreshed, left)
        self._no_route_since = None
        return route

    def notify_room(self) -> None:
        self._freed.set()

    async def wait_for_room(self) -> None:
        await _wait(self._freed, ROOM_POLL)
        self._freed.clear()


async def _wait(event: asyncio.Event, seconds: float) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
