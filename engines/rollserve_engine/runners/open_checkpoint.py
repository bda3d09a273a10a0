"""Picks the class that reads a checkpoint."""

from pathlib import Path

from ..metadata.gguf.names import is_gguf
from .checkpoint import Checkpoint
from .gguf.checkpoint import GgufCheckpoint


def open_checkpoint(
    location: str, trust_remote_code: bool, adapter_path: str | None = None, revision: str | None = None
) -> Checkpoint:
    path = Path(location)
    if path.is_file() or (path.is_absolute() and is_gguf(path.name) and not path.is_dir()):
        return GgufCheckpoint(location, trust_remote_code, adapter_path)
    return Checkpoint(location, trust_remote_code, adapter_path, revision)
