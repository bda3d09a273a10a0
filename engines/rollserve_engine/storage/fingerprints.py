"""Tells whether what a cached result was made from is still the same: the checkpoint, and the code."""

import hashlib
import json
import os
import sys
from contextlib import suppress
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import NamedTuple

from ..metadata.files import weight_files
from ..metadata.gguf.names import part_names
from .cache import digest

ENGINE = Path(__file__).parents[1]
PACKAGES = ("torch", "transformers", "tokenizers", "llvmlite", "peft")
SUFFIXES = {".json", ".txt", ".model", ".spm", ".codes", ".tiktoken", ".jinja", ".safetensors", ".bin"}
SAMPLES, SAMPLE_BYTES = 64, 4096
SECOND = 10**9


@cache
def software_digest() -> str:
    """Of the engine's source, and not of its version, which a clone or a patch does not change."""
    source, versions = hashlib.sha256(), [sys.version]
    for file in sorted(ENGINE.rglob("*.py")):
        source.update(file.read_bytes())
    for package in PACKAGES:
        with suppress(PackageNotFoundError):
            versions.append(version(package))
    return digest(source.hexdigest(), versions)


class Stamp(NamedTuple):
    """When a file was written. Times are in nanoseconds."""

    modified: int
    changed: int
    device: int
    inode: int

    def follows(self, earlier: "Stamp") -> bool:
        """A copy of the file does too, if it has kept the time. A container image keeps only whole seconds."""
        if (self.device, self.inode) == (earlier.device, earlier.inode):
            return self == earlier
        return abs(self.modified - earlier.modified) < (1 if self.modified % SECOND else SECOND)


class Fingerprint(NamedTuple):
    """Reading all of a checkpoint would take as long as packing it, so its content is only sampled."""

    content: str
    stamps: list[Stamp]


def _files(path: Path) -> list[Path]:
    if path.is_file():
        return [path.with_name(name) for name in part_names(path.name)]
    files = {file for file in (*path.iterdir(), *path.glob("additional_chat_templates/*")) if file.suffix in SUFFIXES}
    with suppress(OSError, ValueError):  # An index may name shards of any name. An adapter has no config.
        files.update(weight_files(path, json.loads((path / "config.json").read_bytes())))
    return sorted(file for file in files if file.is_file() and not file.name.startswith((".", "requirements")))


def fingerprint(*checkpoints: Path) -> Fingerprint:
    """Each is a directory, or the first part of a GGUF file."""
    content, stamps = hashlib.sha256(), []
    for file in (file for checkpoint in checkpoints for file in _files(checkpoint)):
        with file.open("rb", buffering=0) as opened:
            status = os.fstat(opened.fileno())
            stamps.append(Stamp(status.st_mtime_ns, status.st_ctime_ns, status.st_dev, status.st_ino))
            content.update(ascii((file.name, status.st_size)).encode())
            for offset in range(0, status.st_size, max(SAMPLE_BYTES, status.st_size // SAMPLES)):
                content.update(os.pread(opened.fileno(), SAMPLE_BYTES, offset))
    return Fingerprint(digest(content.hexdigest()), stamps)
