"""Who holds which blocks of a model, and the way through them. Pure functions."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import NamedTuple


@dataclass(frozen=True)
class ServerInfo:
    """A server of the swarm. It holds the blocks from `start` up to, but not with, `end`."""

    peer: str
    start: int
    end: int
    state: str = "online"  # or joining, offline, unreachable
    name: str | None = None
    round_trip: float | None = None  # seconds
    blocks_per_second: float | None = None
    free_tokens: int | None = None  # of its cache

    def __str__(self) -> str:
        return f"...{self.peer[-6:]} (blocks {self.start}:{self.end})"


class Leg(NamedTuple):
    """A route uses a server from this block to its last."""

    holder: ServerInfo
    start: int


def format_spans(spans: Iterable[range]) -> str:
    return ", ".join(f"{span.start}:{span.stop}" for span in spans)


def _runs(holders: Sequence[ServerInfo], blocks: int) -> list[tuple[int, range]]:
    """Each run of blocks that have equally many servers, behind that number."""
    runs = []
    for cover, group in groupby(range(blocks), lambda block: sum(one.start <= block < one.end for one in holders)):
        members = list(group)
        runs.append((cover, range(members[0], members[-1] + 1)))
    return runs


def gaps(holders: Sequence[ServerInfo], blocks: int) -> list[range]:
    return [span for cover, span in _runs(holders, blocks) if not cover]


def weakest(holders: Sequence[ServerInfo], blocks: int) -> range:
    """Where one more server helps most."""
    return min(_runs(holders, blocks), key=lambda run: (run[0], -len(run[1])))[1]


def divide(blocks: int, servers: int) -> list[range]:
    return [range(*ends) for ends in pairwise(blocks * index // servers for index in range(servers + 1))]


def cheapest_route(holders: Sequence[ServerInfo], blocks: int, cost: Callable[[Leg], float]) -> list[Leg] | None:
    onward: dict[int, tuple[float, list[Leg]]] = {blocks: (0.0, [])}
    for block in sorted({0, *(holder.end for holder in holders)} - {blocks}, reverse=True):
        legs = [Leg(holder, block) for holder in holders if holder.start <= block < holder.end and holder.end in onward]
        ways = [(cost(leg) + onward[leg.holder.end][0], [leg, *onward[leg.holder.end][1]]) for leg in legs]
        if ways:
            onward[block] = min(ways, key=lambda way: way[0])
    return onward[0][1] if 0 in onward else None
