"""A LoRA adapter's files: the checks that need no model, and the private copy that workers read.

The copy is what lets a restarted worker go on with the same weights, whatever has happened to the originals.
"""

import contextlib
import fcntl
import json
import logging
import os
import re
import shutil
import tempfile
import uuid
import weakref
from collections.abc import Iterator
from functools import cache, partial
from itertools import count
from pathlib import Path
from typing import BinaryIO

from rollserve_engine.metadata.files import is_lfs_pointer
from rollserve_engine.metadata.lora import CONFIG_FILE, WEIGHT_FILES, digest_of, lora_unsupported_reason
from rollserve_engine.protocol.sampling_params import LoraRequest
from rollserve_engine.storage.cache import CacheEntry, cache_directory, digest, private_folder

from ..config.settings.model import ModelSettings
from ..errors import InvalidInput
from .locations import HUB_ID
from .model_directory import is_litter

log = logging.getLogger("rollserve.model")

FOLDER = "adapters"
MAX_CONFIG_BYTES = 1 << 20
CHUNK = 1 << 20
IN_HUB_CACHE = re.compile(r"models--[^/]+--([^/]+)/snapshots/")
FORMATTER = re.compile(rb"^@[\w.]*\b(in|out)put_formatter\b", re.MULTILINE)
# QLoRA trains on a quantized copy, whose adapters are meant for the original too.
VARIANT_TAGS = re.compile(r"^meta-|-(unsloth|bnb|[48]bit|fp8|fp16|bf16|awq|gptq|int[48]|hf|gguf)(?=-|$)")

_ids = count(1)
_leases: list[BinaryIO] = []


class AdapterRefused(InvalidInput):
    def __init__(self, name: str, reason: str) -> None:
        super().__init__(f"the adapter {name!r} cannot be served: {reason}")


def startup_adapters(directory: Path | None, checkpoint: Path | None = None) -> list[Path]:
    """The folders in the `adapters/` of a model's directory, and of its `model_id`. Of two namesakes the first counts.

    Not those of a hub id: they are not downloaded, though another program may have left some in the cache.
    """
    found: dict[str, Path] = {}
    for home in (directory, None if IN_HUB_CACHE.search(str(checkpoint)) else checkpoint):
        for path in (home / FOLDER).iterdir() if home and (home / FOLDER).is_dir() else ():
            if path.is_dir() and not is_litter(path.name):
                found.setdefault(path.name, path)
    return [found[name] for name in sorted(found)]


def _hub_name(reference: object) -> str | None:
    """A hub model's name without its owner, so that mirrors match. None for a local directory, which has any name."""
    if not isinstance(reference, str):
        return None
    if cached := IN_HUB_CACHE.search(reference):
        return VARIANT_TAGS.sub("", cached[1].lower())
    if HUB_ID.fullmatch(reference) and "/" in reference and not os.path.exists(reference):
        return VARIANT_TAGS.sub("", reference.rpartition("/")[2].lower())
    return None


def _files_in(folder: Path) -> list[Path]:
    weights = next((folder / name for name in WEIGHT_FILES if (folder / name).is_file()), folder / WEIGHT_FILES[0])
    return [folder / CONFIG_FILE, weights]


def adapter_unsupported_reason(folder: Path, settings: ModelSettings, directory: Path | None) -> str | None:
    """Only a worker can tell whether the weights' shapes fit the model."""
    if missing := [file.name for file in _files_in(folder) if not os.path.isfile(file)]:
        return f"there is no {missing[0]} in {folder}"
    try:
        if pointers := [file.name for file in _files_in(folder) if is_lfs_pointer(file)]:
            return f"its {pointers[0]} is a Git LFS pointer; run `git lfs pull` in the clone"
        if os.path.isfile(code := folder / "model.py") and FORMATTER.search(code.read_bytes()):
            return "its model.py has a formatter, which would not be run; move it to the model's own model.py"
        with (folder / CONFIG_FILE).open("rb") as file:
            config = json.loads(file.read(MAX_CONFIG_BYTES))
    except (OSError, ValueError, RecursionError) as error:
        return f"its {CONFIG_FILE} cannot be read: {error}"
    if not isinstance(config, dict):
        return f"its {CONFIG_FILE} is not a JSON object"
    base = config.get("base_model_name_or_path")
    is_local = directory and os.path.exists(directory / (settings.model_id or ""))
    theirs, ours = _hub_name(base), None if is_local else _hub_name(settings.model_id)
    if theirs and ours and theirs != ours:
        return (
            f"it was trained on {str(base)[:200]}, and this model is {settings.model_id}; "
            f"if it is meant for both, set base_model_name_or_path to null in its {CONFIG_FILE}"
        )
    return lora_unsupported_reason(config, settings.max_lora_rank)


@cache
def _own_folder() -> Path:
    """A version that only this process leases. Taking it removes the copies of servers that have ended."""
    entry = CacheEntry(private_folder(cache_directory(FOLDER), "copies", None), lambda progress: None, _leases)
    with entry.lock("waiting for another server"):
        return entry.build(digest(uuid.uuid4()), lambda folder: None)


def clear_stale_copies() -> None:
    """Those of servers that were killed. Blocks."""
    root = cache_directory(FOLDER)
    if not os.path.isdir(root):
        return
    with contextlib.suppress(OSError):
        _own_folder()
    # A server of version 0.1.0 has one of these, and holds a lock on it. It makes it while it holds `lock`.
    if folders := list(root.glob("server-*")):
        with contextlib.suppress(OSError), (root / "lock").open("ab") as turn:
            fcntl.flock(turn, fcntl.LOCK_EX)
            for folder in folders:
                with contextlib.suppress(OSError):
                    _remove_unless_locked(folder)


def _remove_unless_locked(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        shutil.rmtree(folder)
    finally:
        os.close(descriptor)


def _contents(files: list[Path]) -> Iterator[bytes]:
    for path in files:
        with path.open("rb") as file:
            yield from iter(partial(file.read, CHUNK), b"")


def _copy(name: str, folder: Path) -> Path | None:
    copy = None
    try:
        copy = Path(tempfile.mkdtemp(dir=_own_folder()))
        for file in _files_in(folder):
            shutil.copyfile(file, copy / file.name)
    except OSError as error:
        if copy:
            shutil.rmtree(copy, ignore_errors=True)
        log.warning("The adapter %r could not be copied, so its files must stay as they are: %s", name, error)
        return None
    return copy


def snapshot_adapter(name: str, folder: Path, settings: ModelSettings, directory: Path | None) -> LoraRequest:
    """Checks and copies it, blocking. The copy is removed when no registry or request refers to the result any more."""
    if reason := adapter_unsupported_reason(folder, settings, directory):
        raise AdapterRefused(name, reason)
    # A worker on another machine has no copy, and may find the original.
    adapter = LoraRequest(next(_ids), name, [str(folder)], "")
    if copy := _copy(name, folder):
        adapter.folders.insert(0, str(copy))
        weakref.finalize(adapter, shutil.rmtree, copy, ignore_errors=True)
    try:
        adapter.digest = digest_of(_contents(_files_in(copy or folder)))
    except OSError as error:
        raise AdapterRefused(name, f"cannot read {error.filename}: {error.strerror}") from error
    return adapter
