"""Numbers of workers that were asked for over the API, and that beat a model's own settings."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from ..config.entries import Entry
from ..config.model_settings import ModelSettings
from ..config.resolve import Resolved
from ..workers.placement import Device, Group, plan_group


class Bounds(NamedTuple):
    least: int | None = None  # none: as it was
    most: int | None = None

    def applied_to(self, group: Group) -> Group:
        """A bound that is given moves the other one if it must."""
        most = self.most or max(group.most, self.least or 0)
        return Group(group.device, min(group.least if self.least is None else self.least, most), most)

    def after(self, earlier: "Bounds") -> "Bounds":
        """What the two requests come to together."""
        least = earlier.least if self.least is None else self.least
        most = self.most or (earlier.most and max(earlier.most, least or 0))
        return Bounds(least and min(least, most or least), most)


def bounded(groups: Sequence[Group], bounds: Mapping[Device, Bounds], settings: ModelSettings) -> list[Group]:
    """A device that has no group gets one."""
    by_device = {group.device: group for group in groups}
    for device, asked in bounds.items():
        by_device[device] = asked.applied_to(by_device.get(device) or plan_group(settings, device))
    return list(by_device.values())


def registered(resolved: Resolved[ModelSettings], parameters: Sequence[Entry]) -> tuple[ModelSettings, list[str]]:
    """The settings with a registration's `min_worker` and `max_worker` above all others, and what that overrides."""
    settings, sources = resolved.settings, resolved.sources
    changes: dict[str, int | None] = {}
    warnings = []
    for end in ("min_workers", "max_workers"):
        if (winner := sources.get(end)) and winner in parameters:
            for name in (f"cpu_{end}", f"gpu_{end}"):
                if loser := sources.get(name):
                    changes[name] = None
                    warnings.append(f"{loser.origin}: {loser.key} has no effect: {winner.origin} wins")
    if sources.get("min_workers") in parameters and sources.get("max_workers") not in parameters:
        for name in ("max_workers", "cpu_max_workers", "gpu_max_workers"):
            if (most := getattr(settings, name)) and most < settings.min_workers:
                changes[name] = settings.min_workers
                warnings.append(f"{sources[name].origin}: {sources[name].key} is raised to min_worker")
    return replace(settings, **changes), warnings  # type: ignore[arg-type]
