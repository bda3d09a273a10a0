"""Which devices a model's workers run on, and how many on each. Pure functions, apart from finding the GPUs."""

import os
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from importlib import metadata
from itertools import product
from typing import Any, NamedTuple

from ..config.findings import Finding, warning
from ..config.properties import ConfigError, Entry
from ..config.resolve import Resolved
from ..config.settings.model import ModelSettings

OTHER_MACHINE = "run it on the machine that it is meant for, which `rollserve check --gpus N` plans for"


class Machine(NamedTuple):
    cores: int
    gpus: int


class Device(NamedTuple):
    gpus: tuple[int, ...] = ()  # none: the CPU

    @property
    def kind(self) -> str:
        return "gpu" if self.gpus else "cpu"

    def __str__(self) -> str:
        return "+".join(f"gpu{index}" for index in self.gpus) or "cpu"


@dataclass
class WorkerGroup:
    device: Device
    min_workers: int
    max_workers: int


def choose_devices(listing: str, gpu_count: int, degree: int | str) -> list[Device]:
    """With a degree T, each device is T neighbouring GPUs, and the listing counts those sets."""
    size = max(1, gpu_count) if degree == "max" else int(degree)
    if listing == "*" and not gpu_count:
        return [Device()]
    sets = [Device(tuple(range(first, first + size))) for first in range(0, gpu_count - size + 1, size)]
    if listing == "*":
        if not sets:
            raise ConfigError(
                f"option.tensor_parallel_degree is {size}, but this machine has {gpu_count} GPU(s)",
                setting="tensor_parallel_degree",
            )
        return sets
    devices = []
    for name in listing.split(";"):
        index = -1 if name == "cpu" else int(name.removeprefix("gpu"))
        if index >= len(sets):
            in_sets = f", in {len(sets)} set(s) of {size}" if size > 1 else ""
            raise ConfigError(
                f"load_on_devices names GPU {index}, but this machine has {gpu_count} usable GPU(s){in_sets}",
                setting="load_on_devices",
            )
        devices.append(sets[index] if index >= 0 else Device())
    return list(dict.fromkeys(devices))


def _min_workers(settings: ModelSettings, device: Device) -> int:
    specific = settings.gpu_min_workers if device.gpus else settings.cpu_min_workers
    return settings.min_workers if specific is None else specific


def plan_group(settings: ModelSettings, device: Device) -> WorkerGroup:
    min_workers = _min_workers(settings, device)
    max_workers = (
        (settings.gpu_max_workers if device.gpus else settings.cpu_max_workers)
        or settings.max_workers
        or max(1, min_workers)
    )
    return WorkerGroup(device, min(min_workers, max_workers), max_workers)


def plan_groups(settings: ModelSettings, gpu_count: int) -> list[WorkerGroup]:
    """A file that names GPUs still serves on a machine that has none."""
    devices = choose_devices(settings.load_on_devices if gpu_count else "*", gpu_count, settings.degree)
    return [plan_group(settings, device) for device in devices]


def raise_maxima(config: Resolved[ModelSettings], parameters: Sequence[Entry]) -> list[Finding]:
    """A `min_worker` given at registration beats each maximum in the model's own settings."""
    settings, sources = config.settings, config.sources
    if sources.get("min_workers") not in parameters:
        return []
    maxima = ("max_workers", "cpu_max_workers", "gpu_max_workers")
    too_low = [name for name in maxima if name in sources and getattr(settings, name) < settings.min_workers]
    raised: dict[str, Any] = dict.fromkeys(too_low, settings.min_workers)
    config.settings = replace(settings, **raised)
    return [warning(sources[n].origin, f"{sources[n].key} is raised to `min_worker`", "raise it") for n in too_low]


def placement_warnings(config: Resolved[ModelSettings], groups: list[WorkerGroup]) -> Iterator[Finding]:
    settings, kinds, fix = config.settings, {group.device.kind for group in groups}, f"remove it, or {OTHER_MACHINE}"
    for (kind, other), end in product((("cpu", "gpu"), ("gpu", "cpu")), ("min", "max")):
        if kinds == {other} and getattr(settings, name := f"{kind}_{end}_workers") is not None:
            problem = f"{kind}.{end}Workers has no effect: the model runs on the {other.upper()}"
            yield warning(config.origin(name), problem, fix)
    if "gpu" not in kinds and {*settings.load_on_devices.split(";")} - {"*", "cpu", "-1"}:
        problem = "load_on_devices has no effect: this machine has no GPU, so the model runs on the CPU"
        yield warning(config.origin("load_on_devices"), problem, fix)
    if settings.quantize and "gpu" in kinds:
        problem = "option.quantize IS NOT APPLIED on a GPU: the weights need their full memory there"
        yield warning(config.origin("quantize"), problem, fix)
    for group in groups:
        if (asked := _min_workers(settings, group.device)) > group.min_workers:
            problem = f"minWorkers is lowered from {asked} to maxWorkers, {group.max_workers}, on {group.device}"
            yield warning(config.origin(f"{group.device.kind}_min_workers", "min_workers"), problem, "raise maxWorkers")


class Gpu(NamedTuple):
    uuid: str
    free_bytes: int | None


def find_gpus() -> list[Gpu]:
    """The GPUs that a worker's torch could use, in the order of CUDA_VISIBLE_DEVICES, found without importing torch."""
    if not shutil.which("nvidia-smi") or "+cpu" in metadata.version("torch"):
        return []
    command = ["nvidia-smi", "--query-gpu=uuid,memory.free", "--format=csv,noheader,nounits"]
    try:
        listing = subprocess.run(command, capture_output=True, text=True, timeout=30, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return []
    return visible_gpus(listing, os.environ.get("CUDA_VISIBLE_DEVICES"))


def visible_gpus(listing: str, visible: str | None) -> list[Gpu]:
    rows = [line.split(", ") for line in listing.splitlines()]
    # A GPU that shares the machine's memory reports none of its own.
    gpus = [Gpu(uuid, int(free) << 20 if free.isdigit() else None) for uuid, free in rows]
    if visible is None:
        return gpus
    chosen = []
    for name in map(str.strip, visible.split(",")):
        matches = [gpu for index, gpu in enumerate(gpus) if name == str(index) or (name and gpu.uuid.startswith(name))]
        if name.startswith("MIG-"):
            matches = [Gpu(name, None)]
        if not matches:  # CUDA stops at the first name that it does not know.
            break
        chosen.append(matches[0])
    return chosen
