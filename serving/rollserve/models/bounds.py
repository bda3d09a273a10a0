"""Numbers of workers that were asked for over the API, and that beat a model's own settings."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..config.settings.model import ModelSettings
from ..planning.placement import Device, WorkerGroup, plan_group

MAX_WORKERS = 1024


class Bounds(NamedTuple):
    min_workers: int | None = None  # none: as it was
    max_workers: int | None = None

    def applied_to(self, group: WorkerGroup) -> WorkerGroup:
        """A bound that is given moves the other one if it must."""
        max_workers = self.max_workers or max(group.max_workers, self.min_workers or 0)
        return WorkerGroup(
            group.device,
            min(group.min_workers if self.min_workers is None else self.min_workers, max_workers),
            max_workers,
        )

    def after(self, earlier: "Bounds") -> "Bounds":
        """What the two requests come to together."""
        min_workers = earlier.min_workers if self.min_workers is None else self.min_workers
        max_workers = self.max_workers or (earlier.max_workers and max(earlier.max_workers, min_workers or 0))
        return Bounds(min_workers and min(min_workers, max_workers or min_workers), max_workers)


def merged(earlier: Mapping[Device, Bounds], asked: Mapping[Device, Bounds]) -> dict[Device, Bounds]:
    return {**earlier, **{device: bounds.after(earlier.get(device, Bounds())) for device, bounds in asked.items()}}


def bounded(
    groups: Sequence[WorkerGroup], bounds: Mapping[Device, Bounds], settings: ModelSettings
) -> list[WorkerGroup]:
    """A device that has no group gets one."""
    by_device = {group.device: group for group in groups}
    for device, asked in bounds.items():
        by_device[device] = asked.applied_to(by_device.get(device) or plan_group(settings, device))
    return list(by_device.values())
