"""Which servers of a Petals swarm hold which blocks (layers) of a model, and routes through them. Pure functions."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import NamedTuple


@dataclass(frozen=True)
class ServerInfo:
    """A server of the swarm. It holds the blocks from `start` up to, but not including, `end`."""

    peer: str
    start: int
    end: int
    state: str = "online"  # or joining, offline, unreachable
    name: str | None = None
    round_trip: float | None = None  # seconds
    blocks_per_second: float | None = None
    free_tokens: int | None = None  # of its cache
    rewinds: bool = False  # A session can go back to an earlier token, which speculation needs.
    weights: str = "unknown"  # how it holds them, such as bfloat16 or int4

    def __str__(self) -> str:
        return f"...{self.peer[-6:]} (blocks {self.start}:{self.end})"


class RemoteSpan(NamedTuple):
    """A part of a route: one server's blocks, from `start` to its last."""

    server: ServerInfo
    start: int


def format_spans(spans: Iterable[range]) -> str:
    return ", ".join(f"{span.start}:{span.stop}" for span in spans)


def _runs(servers: Sequence[ServerInfo], blocks: int) -> list[tuple[int, range]]:
    """(number of servers, blocks) for each run of blocks that have equally many."""
    runs = []
    for count, group in groupby(range(blocks), lambda block: sum(one.start <= block < one.end for one in servers)):
        members = list(group)
        runs.append((count, range(members[0], members[-1] + 1)))
    return runs


def gaps(servers: Sequence[ServerInfo], blocks: int) -> list[range]:
    return [span for count, span in _runs(servers, blocks) if not count]


def weakest(servers: Sequence[ServerInfo], blocks: int) -> range:
    """Where one more server helps most."""
    return min(_runs(servers, blocks), key=lambda run: (run[0], -len(run[1])))[1]


def divide(blocks: int, servers: int) -> list[range]:
    return [range(*ends) for ends in pairwise(blocks * index // servers for index in range(servers + 1))]


def cheapest_route(
    servers: Sequence[ServerInfo], blocks: int, cost: Callable[[RemoteSpan], float]
) -> list[RemoteSpan] | None:
    best_from: dict[int, tuple[float, list[RemoteSpan]]] = {blocks: (0.0, [])}
    for block in sorted({0, *(server.end for server in servers)} - {blocks}, reverse=True):
        spans = [
            RemoteSpan(server, block)
            for server in servers
            if server.start <= block < server.end and server.end in best_from
        ]
        routes = [
            (cost(span) + best_from[span.server.end][0], [span, *best_from[span.server.end][1]]) for span in spans
        ]
        if routes:
            best_from[block] = min(routes, key=lambda way: way[0])
    return best_from[0][1] if 0 in best_from else None
