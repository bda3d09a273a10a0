"""Which devices a model's workers run on, how many on each, and with how many ranks."""

import os
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from importlib import metadata
from itertools import product
from typing import Any, NamedTuple

from rollserve_engine.metadata.architectures import Config
from rollserve_engine.metadata.ranks import autotp_max_ranks, fused_max_ranks

from ..config.findings import Finding, warning
from ..config.properties import ConfigError, Entry
from ..config.resolve import Resolved
from ..config.settings.model import ModelSettings
from .mode import HandlerPlan, Mode

OTHER_MACHINE = "run it on the machine that it is meant for, which `rollserve check --gpus N` plans for"


class Machine(NamedTuple):
    cores: int
    gpus: int
    free_bytes: int | None = None  # of its own memory, if `check` is to compare that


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


class ParallelConfig(NamedTuple):
    ranks: int = 1
    deepspeed: bool = False
    warning: str | None = None


def runs_on_every_rank(settings: ModelSettings, plan: HandlerPlan) -> bool:
    return plan.has_own_handler and plan.mode is not Mode.ROLLING and settings.engine in ("MPI", "DeepSpeed")


def _handler_parallelism(
    settings: ModelSettings, device: Device, degree: int, cores: int, plan: HandlerPlan
) -> ParallelConfig:
    """A user's handler shards its model itself. A built-in task runs in one process."""
    ranks = 1
    if runs_on_every_rank(settings, plan) and (device.gpus or settings.names_deepspeed):
        ranks = degree if device.gpus else min(degree, cores)
    if ranks == degree or device.gpus:
        return ParallelConfig(ranks)
    why = "the number of cores" if ranks == cores else "since on a CPU only a handler under engine=DeepSpeed gets ranks"
    return ParallelConfig(ranks, warning=f"option.tensor_parallel_degree={degree} is lowered to {ranks}, {why}")


def plan_parallelism(
    settings: ModelSettings, device: Device, config: Config, cores: int, plan: HandlerPlan | None = None
) -> ParallelConfig:
    """A file written for a machine with many GPUs must still serve on a laptop."""
    degree = len(device.gpus) or (1 if settings.degree == "max" else int(settings.degree))
    asked = f"option.tensor_parallel_degree={degree}"
    if plan and plan.mode is not Mode.ROLLING:
        return _handler_parallelism(settings, device, degree, cores, plan)
    if settings.names_petals:
        return ParallelConfig(
            warning=f"{asked} has no effect: the swarm's servers hold the blocks" if degree > 1 else None
        )
    if settings.backend_class or not (settings.names_deepspeed or len(device.gpus) > 1):
        why = "the back end is your own" if settings.backend_class else "on a CPU, only engine=DeepSpeed starts ranks"
        return ParallelConfig(warning=f"{asked} has no effect: {why}" if degree > 1 else None)

    runs_own_code = settings.trust_remote_code and config.get("auto_map")
    may_be_fused = settings.runner in ("auto", "fused") and not runs_own_code
    heads = (may_be_fused and fused_max_ranks(config)) or autotp_max_ranks(config)
    if heads is None or heads == 1 < len(device.gpus):
        how = f"split by layers over {degree} GPUs" if len(device.gpus) > 1 else "without DeepSpeed"
        return ParallelConfig(
            warning=f"AutoTP cannot shard this {config.get('model_type')} model: it runs in one process, {how}"
        )
    limits = {"as many as it has heads to shard": heads, "the number of cores": degree if device.gpus else cores}
    reason = min(limits, key=limits.__getitem__)
    ranks = min(degree, limits[reason])
    return ParallelConfig(ranks, True, f"{asked} is lowered to {ranks}, {reason}" if ranks < degree else None)
