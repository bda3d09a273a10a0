"""Folders in the cache that are keyed by their content, and that any number of processes may ask for at once.

A key's folder holds a lock, a folder for each attempt, and `ready`, a link to the attempt that finished. An environment
cannot be moved once it is built, so it is the link that makes it appear, in one step.
"""

import contextlib
import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

import filelock

from rollserve_engine.protocol.control import LoadProgress

from ...errors import LoadFailed
from ..cache import cache_directory

POLL = 1.0


def digest(file: Path) -> str:
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()


def bytes_under(folder: Path) -> int:
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(OSError):  # A build is at work here.
                total += os.lstat(os.path.join(parent, name)).st_size
    return total


def obtain(kind: str, recipe: object, build: Callable[[Path], None], report: Callable[[LoadProgress], None]) -> Path:
    """The folder for this recipe, which is anything that JSON can hold. `build` fills an empty one if need be."""
    key = hashlib.sha256(json.dumps(recipe, sort_keys=True).encode()).hexdigest()[:16]
    home = cache_directory("environments", "DJL_VENV_DIR") / f"{kind}-{key}"
    ready = home / "ready"
    if ready.is_dir():  # with no lock, so that a prepared cache may be read-only
        return ready.resolve()
    try:
        home.mkdir(parents=True, exist_ok=True)
        lock = _acquire(home, report)
    except OSError as error:
        raise LoadFailed(
            f"cannot write to {home.parent}: {error.strerror}; set ROLLSERVE_CACHE_DIR to a folder that can be written"
        ) from error
    try:
        if not ready.is_dir():
            _build(home, ready, build)
    finally:
        lock.release()
    return ready.resolve()


def _acquire(home: Path, report: Callable[[LoadProgress], None]) -> filelock.BaseFileLock:
    lock = filelock.FileLock(home / "lock")
    while True:
        try:
            lock.acquire(timeout=POLL)
            return lock
        except filelock.Timeout:  # The other's progress is ours.
            report(LoadProgress("waiting for another build of the same environment", bytes_under(home), 0, "bytes"))


def _build(home: Path, ready: Path, build: Callable[[Path], None]) -> None:
    ready.unlink(missing_ok=True)
    for abandoned in home.glob("build-*"):
        shutil.rmtree(abandoned, ignore_errors=True)
    folder = Path(tempfile.mkdtemp(prefix="build-", dir=home))
    try:
        folder.chmod(home.stat().st_mode)  # An image is often prepared by one user, and run by another.
        build(folder)
        ready.symlink_to(folder.name)
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
