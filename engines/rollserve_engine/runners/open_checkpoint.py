"""Picks the class that reads a checkpoint."""

from .checkpoint import Checkpoint


def open_checkpoint(
    location: str, trust_remote_code: bool, adapter_path: str | None = None, revision: str | None = None
) -> Checkpoint:
    return Checkpoint(location, trust_remote_code, adapter_path, revision)
