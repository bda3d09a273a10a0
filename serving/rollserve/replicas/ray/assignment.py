"""What a node is told about the process that it runs, and the checks that only the node can make."""

from dataclasses import dataclass, replace
from pathlib import Path

from rollserve_engine.metadata.machine import available_memory
from rollserve_engine.protocol.config import EngineConfig

from ...artifacts.cache import Report
from ...artifacts.downloads import current_downloads, use_downloads
from ...artifacts.fetch import Files, fetch, fetch_copy
from ...config.settings.value_types import MB
from ...errors import LoadFailed
from ...planning import secure_mode
from ...planning.mode import needs_checkpoint
from ...planning.petals import fetch_blocks
from ...planning.placement import Device, find_gpus
from ...planning.preparation import with_local_parts
from ...planning.spec import ModelSpec
from ..launcher import require_memory


def _require(path: Path) -> None:
    if not path.is_dir():
        raise LoadFailed(f"there is no directory {path}: mount or copy it to that path on every node, or use a hub id")


@dataclass(frozen=True)
class Assignment:
    spec: ModelSpec
    rank: int
    ranks: int
    gpus: int  # that this process sees
    host: str
    threads: int
    memory_share: float
    promised_bytes: int  # to processes that are still loading on the node

    def localize(self, report: Report) -> ModelSpec:
        """The spec with this node's own files and environment."""
        spec = self.spec
        if spec.offline:
            use_downloads(replace(current_downloads(), offline=True))
        if spec.secure_mode:
            secure_mode.enforce(secure_mode.check_channels(spec.secure_mode))
        if spec.directory and (spec.plan.code or spec.interpreter.from_requirements):
            _require(spec.directory)
        files = self._find_files(report)
        return with_local_parts(replace(spec, path=files.path, adapter=files.adapter), report)

    def _find_files(self, report: Report) -> Files:
        """A directory must be at the front end's path. A hub model is fetched, at the commit that the front end got."""
        settings, path = self.spec.settings, self.spec.adapter or self.spec.path
        for_handler = not (settings.names_petals or needs_checkpoint(settings, self.spec.plan.code))
        if files := fetch_copy(settings, path, report, for_handler=for_handler):
            return files
        bring = fetch_blocks if settings.names_petals else fetch
        if settings.model_id and path.parent.match(f"models--{settings.model_id.replace('/', '--')}/snapshots"):
            return bring(replace(settings, revision=path.name), None, report, lambda config: None)
        _require(path)
        if for_handler:
            return Files(path, 0, {})
        return bring(replace(settings, model_id=str(path)), self.spec.directory, report, lambda config: None)

    def check_memory(self) -> None:
        settings = self.spec.settings
        need, parts = self.spec.memory.needs(settings, self.ranks, bool(self.gpus))
        if self.ranks > 1:
            need, parts = need // self.ranks, f"one rank's share of {parts}"
        if not self.gpus:
            free = max(0, available_memory() - self.promised_bytes)
            require_memory(Device(), need, parts, free, settings.reserved_memory_mb * MB)
        elif (sizes := [gpu.free_bytes for gpu in find_gpus()]) and None not in sizes:
            free, reserved = sum(filter(None, sizes)), settings.gpu_reserved_memory_mb * MB
            require_memory(Device(tuple(range(self.gpus))), need, parts, free, reserved)

    def for_this_node(self, config: EngineConfig, local: ModelSpec) -> EngineConfig:
        device, *split_over = [f"cuda:{index}" for index in range(self.gpus)] or ["cpu"]
        return replace(
            config,
            model_path=str(local.path),
            adapter_path=str(local.adapter) if local.adapter else None,
            draft_path=str(local.draft) if local.draft else None,
            threads=self.threads,
            memory_share=self.memory_share,
            host=self.host,
            device=device,
            split_over=split_over,
        )
