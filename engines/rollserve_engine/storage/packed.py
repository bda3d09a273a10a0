"""The folders of the packed cache: one for each model and precision, and one for the kernels of each release."""

import fcntl
import json
import os
import re
import shutil
import stat
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

from .cache import WrongOwner, digest, sizes_in
from .fingerprints import ENGINE

ABOUT = "about.json"  # Its time is that of the entry's last use.
ENTRY = re.compile(r"[\w-]*-[0-9a-f]{20}")
SPARE_DISK_BYTES = 10**10  # are left to others, or a tenth of a smaller disk


class NoRoom(OSError):
    pass


class PackedEntry(NamedTuple):
    folder: Path
    source: str
    contents: str
    size: int
    last_used: float


def open_folder(root: Path, name: str, key: object, mode: int) -> Path:
    """It holds code, so it is used only if whoever can write to it could change rollserve's own code too."""
    label = re.sub(r"[^\w-]", "_", name, flags=re.ASCII)[:40]
    folder = root / f"{label}-{digest(key)}"
    if not folder.is_dir():
        folder.mkdir(mode, parents=True, exist_ok=True)
    status = folder.lstat()
    if status.st_uid not in (0, os.getuid(), ENGINE.stat().st_uid) or status.st_mode & stat.S_IWOTH:
        raise WrongOwner(f"another user can write to {folder}")
    with suppress(OSError):
        folder.chmod(stat.S_IMODE(status.st_mode) | mode)
        os.utime(folder / ABOUT)
    return folder


def describe_folder(folder: Path, source: str, contents: str) -> None:
    (folder / ABOUT).write_text(json.dumps({"source": source, "contents": contents}))


def entries_in(root: Path) -> list[PackedEntry]:
    """The least recently used first."""
    entries = []
    for folder in filter(lambda folder: ENTRY.fullmatch(folder.name), root.glob("*")):
        with suppress(OSError, ValueError, LookupError, TypeError):  # Whatever else lies there is not ours.
            about, used = json.loads((folder / ABOUT).read_bytes()), (folder / ABOUT).stat().st_mtime
            entries.append(
                PackedEntry(folder, about["source"], about["contents"], sum(sizes_in(folder).values()), used)
            )
    return sorted(entries, key=lambda entry: entry.last_used)


def _lock_all(folder: Path, locks: ExitStack) -> bool:
    try:
        for file in (*folder.glob("lock"), *folder.glob("v-*/manifest")):
            fcntl.flock(locks.enter_context(file.open("rb")), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def is_in_use(entry: PackedEntry) -> bool:
    with ExitStack() as locks:
        return not _lock_all(entry.folder, locks)


def remove(entry: PackedEntry) -> bool:
    """False if a worker has it mapped, or is writing it."""
    with ExitStack() as locks:
        if is_free := _lock_all(entry.folder, locks):
            shutil.rmtree(entry.folder)
    return is_free


def make_room(folder: Path, size: int, max_bytes: int) -> None:
    """For so many more bytes in this folder. Other entries go only if that will be enough."""
    entries = entries_in(folder.parent)
    beyond_limit = sum(entry.size for entry in entries) + size - max_bytes
    disk = shutil.disk_usage(folder)
    beyond_disk = size + min(SPARE_DISK_BYTES, disk.total // 10) - disk.free
    lacking = max(beyond_limit, beyond_disk)
    unused = [entry for entry in entries if entry.folder != folder and not is_in_use(entry)] if lacking > 0 else []
    for entry in unused if sum(entry.size for entry in unused) >= lacking else ():
        if lacking > 0 and remove(entry):
            lacking -= entry.size
    if lacking > 0:
        limit = "packed_cache_size_mb" if beyond_limit > beyond_disk else "the disk"
        raise NoRoom(f"{limit} leaves no room for {size / 1e6:.0f} MB")
