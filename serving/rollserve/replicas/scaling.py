"""When workers start and stop: the scaling rule, and the back-off after failures. No I/O."""

from collections.abc import Sequence
from typing import NamedTuple

from ..planning.placement import Device, WorkerGroup


class WorkerLoad(NamedTuple):
    """A worker that is loading or ready."""

    id: int
    device: Device
    loading: bool
    in_flight: int
    idle_seconds: float


class Changes(NamedTuple):
    start: list[Device]
    retire: list[int]


def plan_changes(
    groups: Sequence[WorkerGroup], members: Sequence[WorkerLoad], waiting: int, slots: int, max_idle_time: float
) -> Changes:
    """`waiting` prompts have found no free slot, and a worker has `slots` of them."""
    changes = Changes([], [])
    headroom: dict[Device, int] = {}
    for group in groups:
        # In the order of retirement: loading, then with the fewest jobs, then newest.
        own = sorted(
            (m for m in members if m.device == group.device), key=lambda m: (not m.loading, m.in_flight, -m.id)
        )
        while len(own) > group.max_workers:
            changes.retire.append(own.pop(0).id)
        # A worker is not given up while its replacement is still loading.
        spare = sum(not member.loading for member in own) - group.min_workers
        idle = [m for m in own if not (m.loading or m.in_flight or waiting) and m.idle_seconds >= max_idle_time]
        changes.retire.extend(member.id for member in idle[: max(0, spare)])
        changes.start.extend([group.device] * (group.min_workers - len(own)))
        headroom[group.device] = group.max_workers - max(group.min_workers, len(own))

    coming = len(changes.start) + sum(member.loading and member.id not in changes.retire for member in members)
    while waiting > coming * slots and any(headroom.values()):
        device = max(headroom, key=headroom.__getitem__)
        headroom[device] -= 1
        changes.start.append(device)
        coming += 1
    return changes


FIRST_DELAY, LONGEST_DELAY = 0.25, 15.0


class Backoff:
    def __init__(self, forgiven_after: float) -> None:
        self.count = 0
        self.no_start_before = 0.0
        self._forgiven_after = forgiven_after
        self._healthy_since: float | None = None

    def recovered(self, now: float) -> None:
        if self._healthy_since is None:
            self._healthy_since = now

    def record(self, now: float) -> None:
        """The first failure is retried at once; each further one doubles the wait."""
        if self._healthy_since is not None and now - self._healthy_since >= self._forgiven_after:
            self.count = 0
        self._healthy_since = None
        delay = min(LONGEST_DELAY, FIRST_DELAY * 2 ** min(self.count - 1, 16)) if self.count else 0.0
        self.count += 1
        self.no_start_before = now + delay

    def hold_off(self, now: float, *, briefly: bool = False) -> None:
        """For a start that failed while other workers serve: no reason to fail the model, or to try again soon."""
        self.no_start_before = now + (FIRST_DELAY if briefly else LONGEST_DELAY)
