"""What a model's directory looks like, and what may lie about in one without meaning anything."""

import os
from fnmatch import fnmatchcase
from pathlib import Path

from ..config.model import PROPERTIES
from .checkpoint import ADAPTER_CONFIG, CONFIG
from .locations import is_archive, split_tag

MODEL_FILES = (PROPERTIES, CONFIG, ADAPTER_CONFIG, "model.py")
LITTER = (".*", "__macosx", "lost+found", "thumbs.db", "desktop.ini")
NOTES = ("readme", "license", "notice", "*.md", "readme.txt", "license.txt", "notice.txt", "*.sha256")


def is_litter(name: str) -> bool:
    return any(fnmatchcase(name.lower(), pattern) for pattern in LITTER)


def is_stray(name: str) -> bool:
    return is_litter(name) or any(fnmatchcase(name.lower(), pattern) for pattern in NOTES)


def entries_of(directory: Path) -> list[Path]:
    return sorted(entry for entry in directory.iterdir() if not is_stray(entry.name))


def is_model(directory: Path) -> bool:
    return any((directory / name).is_file() for name in MODEL_FILES)


def cache_folder(hub_id: str) -> Path:
    """A repository's folder in the hub's cache."""
    from huggingface_hub.constants import HF_HUB_CACHE  # Unlike the client, this is quick to import.

    return Path(HF_HUB_CACHE, "models--" + split_tag(hub_id)[0].replace("/", "--"))


def hub_snapshot(repository: Path, revision: str | None = None) -> Path | None:
    """The files of a revision, if this is a model's folder in the hub's cache, such as `models--org--name`."""
    reference = repository / "refs" / (revision or "main")
    commit = reference.read_text("ascii", "replace").strip() if os.path.isfile(reference) else revision or "main"
    snapshot = repository / "snapshots" / commit
    return snapshot if commit.isalnum() and os.path.isdir(snapshot) else None


def checkpoint_in(directory: Path, revision: str | None = None) -> Path:
    """Like `innermost`, but a folder of the hub's cache stands for its snapshot."""
    directory = innermost(directory)
    snapshot = None if is_model(directory) else hub_snapshot(directory, revision)
    return snapshot if snapshot and snapshot.resolve().is_relative_to(directory.resolve()) else directory


def _only_entry(directory: Path) -> Path | None:
    """A link does not count: it could lead out of the places from which models may be loaded."""
    entries = [] if is_model(directory) else entries_of(directory)
    return entries[0] if len(entries) == 1 and not entries[0].is_symlink() else None


def innermost(directory: Path) -> Path:
    """A directory that holds nothing but another, as archives often unpack, stands for that one."""
    while (entry := _only_entry(directory)) and entry.is_dir():
        directory = entry
    return directory


def only_archive(directory: Path) -> Path | None:
    entry = _only_entry(directory)
    return entry if entry and entry.is_file() and is_archive(entry.name) else None
