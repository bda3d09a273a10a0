"""What a node is told about the process that it runs, and the checks that only the node can make."""

from dataclasses import dataclass, replace
from pathlib import Path

from rollserve_engine.metadata.gguf.names import is_gguf
from rollserve_engine.metadata.machine import available_memory
from rollserve_engine.protocol.config import EngineConfig
from rollserve_engine.storage.cache import Report

from ...artifacts.downloads import current_downloads, use_downloads
from ...artifacts.fetch import Files, fetch, fetch_copy
from ...artifacts.locations import is_hub_id
from ...artifacts.model_directory import cache_folder
from ...errors import LoadFailed
from ...planning import secure_mode
from ...planning.memory import require_memory
from ...planning.mode import needs_checkpoint
from ...planning.petals import fetch_blocks
from ...planning.placement import Device, ParallelConfig, find_gpus
from ...planning.preparation import with_local_parts
from ...planning.spec import ModelSpec


def _require(path: Path) -> None:
    if not path.exists():
        what = "file" if is_gguf(path.name) else "directory"
        raise LoadFailed(f"there is no {what} {path}: mount or copy it to that path on every node, or use a hub id")


@dataclass(frozen=True)
class Assignment:
    spec: ModelSpec
    rank: int
    parallel: ParallelConfig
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
        for snapshot in (path, *path.parents) if is_hub_id(settings.model_id or "") else ():
            if snapshot.parent.match(f"{cache_folder(settings.model_id or '').name}/snapshots"):
                return bring(replace(settings, revision=snapshot.name), None, report, lambda config: None)
        _require(path)
        if for_handler:
            return Files(path, 0, {})
        return bring(replace(settings, model_id=str(path)), self.spec.directory, report, lambda config: None)

    def check_memory(self) -> None:
        sizes = [gpu.free_bytes for gpu in find_gpus()] if self.gpus else [available_memory() - self.promised_bytes]
        if sizes and None not in sizes:
            free, device = max(0, sum(filter(None, sizes))), Device(tuple(range(self.gpus)))
            require_memory(self.spec.memory, self.spec.settings, device, self.parallel, free, one_rank=True)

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
