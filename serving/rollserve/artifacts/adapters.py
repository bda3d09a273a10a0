"""An adapter's files: what can be said of them without the model, and the private copy that workers read.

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
import weakref
from collections.abc import Iterator
from functools import cache, partial
from itertools import count
from pathlib import Path

from rollserve_engine.metadata.lora import CONFIG_FILE, WEIGHT_FILES, digest_of, lora_unsupported_reason
from rollserve_engine.protocol.sampling_params import LoraRequest

from ..config.settings.model import ModelSettings
from ..errors import InvalidInput
from .cache import cache_directory
from .locations import HUB_ID

log = logging.getLogger("rollserve.model")

FOLDER = "adapters"
LARGEST_CONFIG = 1 << 20
READ_AT_ONCE = 1 << 20
IN_HUB_CACHE = re.compile(r"models--[^/]+--([^/]+)/snapshots/")
# QLoRA trains on a quantized copy, whose adapters are meant for the original too.
COPY_MARKS = re.compile(r"^meta-|-(unsloth|bnb|[48]bit|fp8|fp16|bf16|awq|gptq|int[48]|hf)(?=-|$)")

_ids = count(1)


class AdapterRefused(InvalidInput):
    def __init__(self, name: str, reason: str) -> None:
        super().__init__(f"the adapter {name!r} cannot be served: {reason}")


def startup_adapters(directory: Path | None) -> list[Path]:
    """The folders in a model's `adapters/`."""
    if not (directory and (directory / FOLDER).is_dir()):
        return []
    return sorted(path for path in (directory / FOLDER).iterdir() if path.is_dir() and not path.name.startswith("."))


def _hub_name(reference: object) -> str | None:
    """Without its owner, since mirrors abound. A local directory's name proves nothing."""
    if not isinstance(reference, str):
        return None
    if cached := IN_HUB_CACHE.search(reference):
        return COPY_MARKS.sub("", cached[1].lower())
    if HUB_ID.fullmatch(reference) and "/" in reference and not os.path.exists(reference):
        return COPY_MARKS.sub("", reference.rpartition("/")[2].lower())
    return None


def _files_in(folder: Path) -> list[Path]:
    weights = next((folder / name for name in WEIGHT_FILES if (folder / name).is_file()), folder / WEIGHT_FILES[0])
    return [folder / CONFIG_FILE, weights]


def adapter_unsupported_reason(folder: Path, settings: ModelSettings, directory: Path | None) -> str | None:
    """Whether its weights fit is known only to a worker."""
    if missing := [file.name for file in _files_in(folder) if not os.path.isfile(file)]:
        return f"there is no {missing[0]} in {folder}"
    try:
        with (folder / CONFIG_FILE).open("rb") as file:
            config = json.loads(file.read(LARGEST_CONFIG))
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


def _lock(folder: Path) -> int:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


@cache
def _own_folder() -> Path:
    """It stays locked while this process lives. The folders of servers that have ended are removed."""
    (root := cache_directory(FOLDER)).mkdir(parents=True, exist_ok=True)
    with (root / "lock").open("ab") as turn:
        fcntl.flock(turn, fcntl.LOCK_EX)
        for other in root.glob("server-*"):
            with contextlib.suppress(OSError):
                os.close(_lock(other))
                shutil.rmtree(other)
        _lock(own := Path(tempfile.mkdtemp(prefix="server-", dir=root)))
    return own


def _contents(files: list[Path]) -> Iterator[bytes]:
    for path in files:
        with path.open("rb") as file:
            yield from iter(partial(file.read, READ_AT_ONCE), b"")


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


def take_in(name: str, folder: Path, settings: ModelSettings, directory: Path | None) -> LoraRequest:
    """Blocks. The copy lasts as long as the result, which each request that uses the adapter holds too."""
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
