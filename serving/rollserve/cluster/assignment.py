"""What a node is told about the process that it runs, and the checks that only the node can make."""

from dataclasses import dataclass, replace
from pathlib import Path

from rollserve_engine.capabilities.machine import available_memory
from rollserve_engine.protocol.messages import Load

from ..errors import LoadFailed
from ..models.artifacts import Report, fetch
from ..workers.blueprint import Blueprint
from ..workers.footprint import MB
from ..workers.launcher import require_memory
from ..workers.placement import Device, find_gpus


@dataclass(frozen=True)
class Assignment:
    blueprint: Blueprint
    rank: int
    ranks: int
    gpus: int  # that this process sees
    host: str
    threads: int
    memory_share: float
    promised_bytes: int  # to processes that are still loading on the node

    def find_files(self, report: Report) -> Path:
        """A directory must be at the front end's path. A hub model is fetched, at the commit that the front end got."""
        settings, path = self.blueprint.settings, self.blueprint.path
        if settings.model_id and path.parent.match(f"models--{settings.model_id.replace('/', '--')}/snapshots"):
            return fetch(replace(settings, revision=path.name), None, report, lambda config: None).path
        if not path.is_dir():
            raise LoadFailed(
                f"there is no directory {path}: mount or copy it to that path on every node, or use a hub id"
            )
        return fetch(replace(settings, model_id=None), path, report, lambda config: None).path

    def check_memory(self) -> None:
        settings = self.blueprint.settings
        need, parts = self.blueprint.footprint.needs(settings, self.ranks)
        if self.ranks > 1:
            need, parts = need // self.ranks, f"one rank's share of {parts}"
        if not self.gpus:
            free = max(0, available_memory() - self.promised_bytes)
            require_memory(Device(), need, parts, free, settings.reserved_memory_mb * MB)
        elif (sizes := [gpu.free_bytes for gpu in find_gpus()]) and None not in sizes:
            require_memory(Device(tuple(range(self.gpus))), need, parts, sum(filter(None, sizes)), 0)

    def correct(self, load: Load, path: Path) -> Load:
        device, *split_over = [f"cuda:{index}" for index in range(self.gpus)] or ["cpu"]
        return replace(
            load,
            model_path=str(path),
            threads=self.threads,
            memory_share=self.memory_share,
            host=self.host,
            device=device,
            split_over=split_over,
        )
