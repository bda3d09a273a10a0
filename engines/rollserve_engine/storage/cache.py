"""The on-disk cache of all that can be made again. Any number of processes may share it, and be killed at any time.

<entry>/lock                    held by whoever looks the entry up or builds it
<entry>/partial/                the lock holder's scratch space

Files that can be moved, such as downloads, have versions:

<entry>/v-<version>/files/      appears whole, by one rename
<entry>/v-<version>/manifest    the files' sizes. A shared lock on it is a lease, which keeps them from being removed

Files that hold their own path, such as a virtual environment, are built in place, once:

<entry>/build-<random>/
<entry>/ready                   a link to the build that finished
"""

import contextlib
import fcntl
import hashlib
import json
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO, Self

from ..protocol.control import LoadProgress

Report = Callable[[LoadProgress], None]

VERSION = re.compile(r"v-[0-9a-f]{20}")
LOCK_POLL = 0.25


class WrongOwner(OSError):
    pass


def cache_directory(kind: str, *variables: str) -> Path:
    """The folder for one kind of thing. The first of `variables` that is set names it outright."""
    import platformdirs  # A model's own environment may lack it, and is told its folders.

    for name in variables:
        if os.environ.get(name):
            return Path(os.environ[name]).absolute()
    root = os.environ.get("ROLLSERVE_CACHE_DIR") or os.environ.get("DJL_CACHE_DIR")
    return Path(root or platformdirs.user_cache_dir("rollserve")).absolute() / kind


def digest(*values: object) -> str:
    """Of their `repr`, so the order of a dict counts."""
    return hashlib.sha256(ascii(values).encode()).hexdigest()[:20]


def file_digest(file: Path) -> str:
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()


def version_of(path: Path) -> str | None:
    """The cached version that holds this path. It is the same on every machine that fetched the same files."""
    return next(filter(VERSION.fullmatch, reversed(path.parts)), None)


def sizes_in(tree: Path) -> dict[str, int]:
    """Of every file, by its relative path. Files may come and go meanwhile."""
    sizes, prefix = {}, os.path.join(tree, "")
    for folder, _, names in os.walk(tree):
        for file in (os.path.join(folder, name) for name in names):
            with contextlib.suppress(OSError):
                sizes[file.removeprefix(prefix)] = os.lstat(file).st_size
    return sizes


def private_folder(root: Path, name: str, key: object) -> Path:
    """For an entry of this user's alone. Under a root such as /tmp, another user's could hold planted code."""
    label = re.sub(r"[^\w-]", "_", name, flags=re.ASCII)[:40]
    folder = root / f"{label}-{digest(key, os.getuid())}"
    folder.mkdir(0o700, parents=True, exist_ok=True)
    if folder.lstat().st_uid != os.getuid():
        raise WrongOwner(f"{folder} belongs to another user")
    return folder


@dataclass
class CacheEntry:
    """Only `ready` and `find` may be used without the lock."""

    folder: Path
    report: Report
    leases: list[BinaryIO] = field(default_factory=list)  # gets one for each version that is found or built

    @property
    def scratch(self) -> Path:
        return self.folder / "partial"

    @property
    def ready(self) -> Path | None:
        """What `build_in_place` made. This writes nothing, so a prepared cache may be read-only."""
        return (self.folder / "ready").resolve() if (self.folder / "ready").is_dir() else None

    @contextlib.contextmanager
    def lock(self, waiting_phase: str) -> Iterator[Self]:
        """Reports the holder's progress while it waits, so that the wait does not count as a stall."""
        from filelock import FileLock, Timeout  # slow to import

        self.folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.folder / "lock")
        while not lock.is_locked:
            try:
                lock.acquire(LOCK_POLL)
            except Timeout:
                done = sum(size for folder in self._unfinished() for size in sizes_in(folder).values())
                self.report(LoadProgress(waiting_phase, done, 0, "bytes"))
        try:
            self._remove_unfinished()  # of a holder that was killed
            self.scratch.mkdir()
            yield self
        finally:
            self._remove_unfinished()
            lock.release()

    def find(self, version: str) -> Path | None:
        """The directory with this version's files, unless a cleaner of old files has removed some."""
        folder = self.folder / f"v-{version}"
        try:
            sizes = json.loads((folder / "manifest").read_bytes())
            is_whole = all((folder / "files" / name).lstat().st_size == size for name, size in sizes.items())
        except (OSError, ValueError):
            return None
        return self._lease(folder) if is_whole else None

    def build(self, version: str, fill: Callable[[Path], object], *, sync: bool = True) -> Path:
        """The directory with this version's files. If it is not there yet, `fill` gets an empty one."""
        if found := self.find(version):
            return found
        staged, folder = self.scratch / "version", self.folder / f"v-{version}"
        (files := staged / "files").mkdir(parents=True)
        fill(files)
        sizes = sizes_in(files)
        for done, name in enumerate(sizes if sync else ()):  # Else a power cut could keep the rename and lose the data.
            self.report(LoadProgress("writing to disk", done, len(sizes), "files"))
            if not (files / name).is_symlink():
                with (files / name).open("rb") as file:
                    os.fsync(file.fileno())
        (staged / "manifest").write_text(json.dumps(sizes))
        shutil.rmtree(folder, ignore_errors=True)
        return self._lease(staged.rename(folder))

    def discard_versions(self) -> None:
        """Leased ones too, which suits only files that their readers keep open."""
        while self.leases:
            self.leases.pop().close()
        for folder in self.folder.glob("v-*"):
            shutil.rmtree(folder)

    def build_in_place(self, fill: Callable[[Path], object]) -> Path:
        if ready := self.ready:
            return ready
        (self.folder / "ready").unlink(missing_ok=True)  # Its target may have been deleted.
        build = Path(tempfile.mkdtemp(prefix="build-", dir=self.folder))
        build.chmod(self.folder.stat().st_mode)  # An image is often prepared by one user, and run by another.
        fill(build)
        (self.folder / "ready").symlink_to(build.name)
        return build.resolve()

    def _lease(self, folder: Path) -> Path:
        """Also removes the other versions, unless they are leased."""
        self.leases.append((folder / "manifest").open("rb"))
        fcntl.flock(self.leases[-1], fcntl.LOCK_SH)
        for other in set(self.folder.glob("v-*")) - {folder}:
            with contextlib.suppress(OSError), (other / "manifest").open("ab") as manifest:
                fcntl.flock(manifest, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(other)
        return folder / "files"

    def _unfinished(self) -> list[Path]:
        return [self.scratch, *(build for build in self.folder.glob("build-*") if build.resolve() != self.ready)]

    def _remove_unfinished(self) -> None:
        for folder in self._unfinished():
            shutil.rmtree(folder, ignore_errors=True)
