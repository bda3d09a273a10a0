"""Starts workers on this machine, and shares its cores and memory among them."""

from dataclasses import dataclass, field
from pathlib import Path

from rollserve_engine.capabilities.machine import available_memory, usable_cores
from rollserve_engine.protocol.messages import Load

from ..config.model_settings import ModelSettings
from ..errors import LoadFailed, OutOfMemory
from .footprint import MB, Footprint
from .placement import Device, Gpu, Group, find_gpus
from .worker import Owner, State, Worker

HEARTBEATS_PER_TIMEOUT = 4


@dataclass(frozen=True)
class Blueprint:
    """What every worker of one model is started from."""

    name: str
    settings: ModelSettings
    path: Path
    footprint: Footprint


@dataclass
class Launcher:
    cores: int = field(default_factory=usable_cores)
    gpus: list[Gpu] = field(default_factory=find_gpus)
    # The groups of all models: their caches fill later, from the same free memory.
    tenants: list[list[Group]] = field(default_factory=list)
    _promised: dict[Worker, int] = field(default_factory=dict)

    def threads_each(self, settings: ModelSettings, workers: int) -> int:
        return settings.threads or max(1, self.cores // max(1, workers))

    def check_memory(self, blueprint: Blueprint, device: Device, workers: int = 1) -> int:
        """The bytes that one worker will take on the device, if there is room for that many of them."""
        settings = blueprint.settings
        need, parts = blueprint.footprint.needs(settings)
        free = self._free_bytes(device)
        reserved = 0 if device.gpus else settings.reserved_memory_mb * MB
        if free is not None and workers * need + reserved > free:
            each = f"each of {workers} workers needs" if workers > 1 else "a worker needs"
            kept = f", of which reserved_memory_mb keeps {reserved // MB}" if reserved else ""
            raise OutOfMemory(
                f"not enough memory on {device}: {each} about {need // MB} MB ({parts}), but {free // MB} MB are "
                f"free{kept}. Use a smaller model, a 16-bit option.dtype, a lower option.kv_cache_tokens or fewer "
                "workers, or correct the estimate with required_memory_mb"
            )
        return need

    def _free_bytes(self, device: Device) -> int | None:
        """Less what the workers that are still loading will take."""
        self._promised = {worker: size for worker, size in self._promised.items() if worker.state is State.LOADING}
        promised = sum(size for worker, size in self._promised.items() if worker.device == device)
        free = dict(find_gpus()).get(self.gpus[device.gpus[0]].uuid) if device.gpus else available_memory()
        return None if free is None else max(0, free - promised)

    def start(self, blueprint: Blueprint, device: Device, threads: int, owner: Owner) -> Worker:
        settings, need = blueprint.settings, self.check_memory(blueprint, device)
        sharers = sum(group.most for groups in self.tenants for group in groups if group.device == device)
        load = Load(
            model_path=str(blueprint.path),
            max_batch_size=settings.max_rolling_batch_size,
            threads=threads,
            heartbeat=min(1.0, settings.predict_timeout / HEARTBEATS_PER_TIMEOUT),
            memory_share=1 / max(1, sharers),
            backend_class=settings.backend_class,
            device="cuda" if device.gpus else "cpu",
            dtype=settings.dtype,
            runner=settings.runner,
            trust_remote_code=settings.trust_remote_code,
            max_length=settings.max_model_len,
            prefill_tokens=settings.prefill_tokens,
            cache_tokens=settings.kv_cache_tokens,
            gpu_memory_utilization=settings.gpu_memory_utilization,
            prefix_caching=settings.prefix_caching,
            extra=settings.extra,
        )
        variables = {"CUDA_VISIBLE_DEVICES": ",".join(self.gpus[index].uuid for index in device.gpus)}
        if not settings.trust_remote_code:  # The files are all here; only a model's own code may want more.
            variables["HF_HUB_OFFLINE"] = "1"
        try:
            worker = Worker(blueprint.name, device, load, variables | (settings.env or {}), settings, owner)
        except OSError as error:
            raise LoadFailed(f"cannot start a worker: {error}") from error
        self._promised[worker] = need
        return worker
