"""Waiting work, in order of priority, then of the tokens that its client was served lately, then of arrival."""

import heapq
import time
from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import count
from operator import attrgetter
from typing import Generic, Protocol, TypeVar
from weakref import WeakValueDictionary

HALF_LIFE = 20  # seconds, of the tokens that a client was served
REMEMBERED = 4096  # clients that have no request open

_numbers = count(1)


@dataclass(eq=False)
class Share:
    """What one client has of one model."""

    id: int = field(default_factory=_numbers.__next__)  # all that a worker learns of the client
    slots: int = 0
    waiting: int = 0  # places in the queue
    _served: float = 0.0
    _served_at: float = 0.0

    def served(self, now: float) -> float:
        return float(self._served * 0.5 ** ((now - self._served_at) / HALF_LIFE))

    def serve(self, tokens: int) -> None:
        now = time.monotonic()
        self._served, self._served_at = self.served(now) + tokens, now


class Shares:
    """A share lasts while a request holds it, or while its client is among the latest. Anyone can make up clients."""

    def __init__(self) -> None:
        self._all: WeakValueDictionary[bytes, Share] = WeakValueDictionary()
        self._latest: OrderedDict[bytes, Share] = OrderedDict()

    def of(self, name: bytes) -> Share:
        share = self._all[name] = self._latest[name] = self._all.get(name) or Share()
        self._latest.move_to_end(name)
        if len(self._latest) > REMEMBERED:
            self._latest.popitem(last=False)
        return share


@dataclass(frozen=True)
class Ticket:
    """All that the queue knows of a piece of work."""

    share: Share
    priority: int
    tokens: int = 0  # that starting it will cost
    places: int = 1
    arrival: int = field(default_factory=_numbers.__next__)


class Ticketed(Protocol):
    ticket: Ticket


T = TypeVar("T", bound=Ticketed)
_by_arrival = attrgetter("ticket.arrival")


class FairQueue(Generic[T]):
    def __init__(self) -> None:
        self.places = 0
        self._lanes: dict[tuple[int, Share], list[T]] = {}  # by priority and client, each in order of arrival

    def __bool__(self) -> bool:
        return bool(self._lanes)

    def add(self, item: T) -> None:
        """One that comes back takes its old place."""
        ticket = item.ticket
        insort(self._lanes.setdefault((ticket.priority, ticket.share), []), item, key=_by_arrival)
        self.places += ticket.places
        ticket.share.waiting += ticket.places

    def discard(self, item: T) -> None:
        ticket = item.ticket
        lane = self._lanes.get((ticket.priority, ticket.share), [])
        index = bisect_left(lane, ticket.arrival, key=_by_arrival)
        if index < len(lane) and lane[index] is item:
            del lane[index]
            self.places -= ticket.places
            ticket.share.waiting -= ticket.places
            if not lane:
                del self._lanes[ticket.priority, ticket.share]

    def __iter__(self) -> Iterator[T]:
        """In the order in which they would start, each costing its tokens. The queue must not change meanwhile."""
        now = time.monotonic()
        # Whole tokens, so that what was served long ago counts for nothing against a newcomer.
        heads = [
            (priority, int(share.served(now)), lane[0].ticket.arrival, 0, lane)
            for (priority, share), lane in self._lanes.items()
        ]
        heapq.heapify(heads)
        while heads:
            priority, served, _, index, lane = heapq.heappop(heads)
            yield lane[index]
            if index + 1 < len(lane):
                served += lane[index].ticket.tokens
                heapq.heappush(heads, (priority, served, lane[index + 1].ticket.arrival, index + 1, lane))

    def heads(self) -> list[T]:
        """The first of each client and priority, in the queue's order."""
        now = time.monotonic()
        heads = (lane[0] for lane in self._lanes.values())
        return sorted(heads, key=lambda one: (one.ticket.priority, int(one.ticket.share.served(now)), _by_arrival(one)))

    @property
    def shares(self) -> list[Share]:
        return [share for _, share in self._lanes]

    def held_by(self, share: Share) -> list[T]:
        return [item for (_, holder), lane in self._lanes.items() if holder is share for item in lane]


def largest_holder(shares: Iterable[Share], newcomer: Ticket) -> Share | None:
    """The client with the most places in the queue, if that is more than the newcomer's would have."""
    holder = max(shares, key=attrgetter("waiting"), default=None)
    return holder if holder and holder.waiting > newcomer.share.waiting + newcomer.places else None


def to_displace(requests: Iterable[T], newcomer: Ticket, needed: int) -> list[T]:
    """Which of the largest holder's requests make room: the least urgent and newest. None, unless they are enough."""
    chosen, freed = [], 0
    for request in sorted(requests, key=attrgetter("ticket.priority", "ticket.arrival"), reverse=True):
        if request.ticket.share.waiting - freed <= newcomer.share.waiting + newcomer.places:
            break
        chosen.append(request)
        if (freed := freed + request.ticket.places) >= needed:
            return chosen
    return []


def takes_slot(waiting: Ticket, running: Ticket) -> bool:
    """A difference of one slot would only change sides, for ever."""
    if waiting.priority != running.priority:
        return waiting.priority < running.priority
    now = time.monotonic()
    return waiting.share.slots + 2 <= running.share.slots and waiting.share.served(now) <= running.share.served(now)
