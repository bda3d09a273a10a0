"""The folder of downloads and unpacked archives, which several servers may share.

<source>/lock                   held while the source is looked up and fetched
<source>/partial/               being filled; whoever holds the lock next clears it
<source>/v-<version>/files/     appears whole, by one rename
<source>/v-<version>/manifest   the files' sizes; each model that uses them holds a shared lock on it
"""

import contextlib
import fcntl
import hashlib
import json
import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

from rollserve_engine.protocol.control import LoadProgress

from ..config.settings.value_types import MB
from ..errors import LoadFailed
from .cache import cache_directory

Report = Callable[[LoadProgress], None]

VERSION = re.compile(r"v-[0-9a-f]{20}")
LOCK_POLL = 0.25


def digest(*facts: object) -> str:
    return hashlib.sha256(ascii(facts).encode()).hexdigest()[:20]


def version_of(path: Path) -> str | None:
    """Of the download that holds this path. It is the same on every machine that fetched the same files."""
    return next(filter(VERSION.fullmatch, reversed(path.parts)), None)


def sizes_in(tree: Path) -> dict[str, int]:
    sizes = {}
    for folder, _, names in os.walk(tree):
        for file in (Path(folder, name) for name in names):
            with contextlib.suppress(FileNotFoundError):
                sizes[str(file.relative_to(tree))] = file.lstat().st_size
    return sizes


def _is_whole(entry: Path) -> bool:
    """A cleaner of old files may have been here."""
    try:
        sizes = json.loads((entry / "manifest").read_bytes())
        return all((entry / "files" / name).lstat().st_size == size for name, size in sizes.items())
    except (OSError, ValueError):
        return False


def _remove_unless_used(entry: Path) -> None:
    with contextlib.suppress(OSError), (entry / "manifest").open("ab") as manifest:
        fcntl.flock(manifest, fcntl.LOCK_EX | fcntl.LOCK_NB)
        shutil.rmtree(entry)


@dataclass
class Slot:
    """One source's place, while its lock is held."""

    folder: Path
    leases: list[BinaryIO]
    report: Report

    @property
    def scratch(self) -> Path:
        return self.folder / "partial"

    def find(self, version: str) -> Path | None:
        entry = self.folder / f"v-{version}"
        return self._lease(entry) if _is_whole(entry) else None

    def build(self, version: str, fill: Callable[[Path], object]) -> Path:
        """The directory with this version's files. If it is not there yet, `fill` gets an empty one."""
        if found := self.find(version):
            return found
        staged, entry = self.scratch / "entry", self.folder / f"v-{version}"
        (staged / "files").mkdir(parents=True)
        fill(staged / "files")
        sizes = sizes_in(staged / "files")
        for done, name in enumerate(sizes):  # Else a power cut could keep the rename and lose the data.
            self.report(LoadProgress("writing to disk", done, len(sizes), "files"))
            if not (staged / "files" / name).is_symlink():
                with (staged / "files" / name).open("rb") as file:
                    os.fsync(file.fileno())
        (staged / "manifest").write_text(json.dumps(sizes))
        shutil.rmtree(entry, ignore_errors=True)
        return self._lease(staged.rename(entry))

    def _lease(self, entry: Path) -> Path:
        self.leases.append((entry / "manifest").open("rb"))
        fcntl.flock(self.leases[-1], fcntl.LOCK_SH)
        for other in set(self.folder.glob("v-*")) - {entry}:
            _remove_unless_used(other)
        return entry / "files"


@dataclass
class Downloads:
    """One model's use of the folder."""

    folder: Path = field(default_factory=lambda: cache_directory("downloads", "SERVING_DOWNLOAD_DIR"))
    limit_mb: int | None = None  # max_unpacked_size_mb
    _leases: list[BinaryIO] = field(default_factory=list)

    def check_size(self, what: object, size: int) -> None:
        if self.limit_mb and size > self.limit_mb * MB:
            raise LoadFailed(f"{what} holds more than {self.limit_mb} MB (max_unpacked_size_mb)")

    def check_room(self, what: object, size: int) -> None:
        self.check_size(what, size)
        if size > (free := shutil.disk_usage(self.folder).free):
            raise LoadFailed(
                f"{what} needs {size // MB} MB, but {self.folder} has {free // MB} MB free; see download_dir"
            )

    @contextlib.contextmanager
    def slot(self, name: str, identity: object, report: Report) -> Iterator[Slot]:
        from filelock import FileLock, Timeout

        label = re.sub(r"[^\w-]", "_", name, flags=re.ASCII)[:40]
        slot = Slot(self.folder / f"{label}-{digest(identity, os.getuid())}", self._leases, report)
        try:
            slot.folder.mkdir(0o700, parents=True, exist_ok=True)
            if slot.folder.lstat().st_uid != os.getuid():  # In a folder such as /tmp, it could hold planted code.
                raise LoadFailed(f"{slot.folder} belongs to another user; remove it, or set download_dir")
            lock = FileLock(slot.folder / "lock")
            while not lock.is_locked:
                try:
                    lock.acquire(LOCK_POLL)
                except Timeout:  # The other's progress is ours.
                    done = sum(sizes_in(slot.scratch).values())
                    report(LoadProgress(f"waiting for another fetch of {name}", done, 0, "bytes"))
            try:
                shutil.rmtree(slot.scratch, ignore_errors=True)
                slot.scratch.mkdir()
                yield slot
            finally:
                shutil.rmtree(slot.scratch, ignore_errors=True)
                lock.release()
        except OSError as error:
            raise LoadFailed(f"cannot store {name} in {self.folder} (download_dir): {error}") from error

    def release(self) -> None:
        """From now on, the fetch of a newer version may remove these files."""
        while self._leases:
            self._leases.pop().close()


# A model sets this in the thread that fetches its files; elsewhere, as on a cluster's node, the process has one.
_current: ContextVar[Downloads] = ContextVar("downloads")
_of_the_process: list[BinaryIO] = []


def use_downloads(downloads: Downloads) -> None:
    _current.set(downloads)


def current_downloads() -> Downloads:
    return _current.get(None) or Downloads(_leases=_of_the_process)
