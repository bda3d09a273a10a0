"""A model's stateful sessions, as files that the front end and all its workers share.

<root>/lock                     held by whoever adds, changes or removes a session
<root>/<hash of id>/record      JSON: the format's version, when it expires, and whose it is
<root>/<hash of id>/<hash of key>   a value of the handler's
"""

import fcntl
import hashlib
import json
import os
import re
import shutil
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from ..protocol.config import SessionsConfig
from .cache import digest

VERSION = 1
RECORD = "record"
HASHED = re.compile(r"[0-9a-f]{64}")
SESSION_ID = re.compile(r"[A-Za-z0-9][A-Za-z0-9-]{0,255}")  # as SageMaker allows it
SHARED_MEMORY = "/dev/shm"
DEFAULT_EXPIRATION, DEFAULT_LIMIT = 1200, 1000


class TooManySessions(Exception):
    pass


class Record(NamedTuple):
    expires: float
    owner: str | None  # a key's name, or empty for any other caller. None: a handler opened it, and nobody has it yet


def hashed(name: str) -> str:
    return hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()


def checked_id(given: object) -> str:
    """Clients often send back the whole header, with its `; Expires=`."""
    session_id = given.partition(";")[0].strip() if isinstance(given, str) else ""
    if not SESSION_ID.fullmatch(session_id):
        raise ValueError("a session's id has 1 to 256 letters, digits and hyphens")
    return session_id


def sessions_root(parent: Path | None, *identity: str) -> Path:
    default = SHARED_MEMORY if os.access(SHARED_MEMORY, os.W_OK) else tempfile.gettempdir()
    return Path(parent or default, f"rollserve-sessions-{digest(os.getuid(), *identity)}")


def write_whole(file: Path, data: bytes) -> None:
    """No reader sees half of it, even if the writer is killed."""
    partial = file.with_name(f"partial-{uuid.uuid4().hex}")
    try:
        partial.write_bytes(data)
        partial.replace(file)
    finally:
        partial.unlink(missing_ok=True)


def _read_record(folder: Path) -> Record | None:
    """None if there is none, or if it has expired."""
    try:
        document = json.loads((folder / RECORD).read_bytes())
        if document["version"] == VERSION and document["expires"] > time.time():
            return Record(document["expires"], document["owner"])
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        pass
    return None


class SessionStore:
    """Nothing is on disk until the first session."""

    def __init__(self, config: SessionsConfig) -> None:
        self.root, self._expiration, self._limit = Path(config.root), config.expiration, config.limit

    def folder(self, session_id: str) -> Path:
        return self.root / hashed(session_id)

    def find(self, session_id: str) -> Record | None:
        return _read_record(self.folder(session_id)) if self._exists() else None

    def claim(self, session_id: str, owner: str | None, expires: float | None = None) -> Record:
        """Opens the session if need be. One that has an owner stays as it is."""
        with self._locked():
            folder = self.folder(session_id)
            if not (record := _read_record(folder)):
                self._add(folder)
            elif record.owner is not None:
                return record
            record = Record(expires or (record.expires if record else time.time() + self._expiration), owner)
            write_whole(folder / RECORD, json.dumps({"version": VERSION, **record._asdict()}).encode())
            return record

    def restore(self, session_id: str, fill: Callable[[Path], None]) -> Record | None:
        """Takes in a session whose files `fill` writes into a folder, unless it has expired."""
        self.root.mkdir(0o700, parents=True, exist_ok=True)
        self._exists()
        with tempfile.TemporaryDirectory(dir=self.root) as scratch:
            (files := Path(scratch, "files")).mkdir()
            fill(files)
            with self._locked():
                folder = self.folder(session_id)
                if _read_record(files) and not _read_record(folder):
                    self._add(folder)
                    files.replace(folder)
                return _read_record(folder)

    def remove(self, session_id: str) -> bool:
        """Whether it was open."""
        if not self._exists():
            return False
        with self._locked():
            folder = self.folder(session_id)
            was_open = bool(_read_record(folder))
            (folder / RECORD).unlink(missing_ok=True)
            shutil.rmtree(folder, ignore_errors=True)
            return was_open

    def sweep(self) -> list[Path]:
        """Removes the sessions that have expired, and gives the folders of the rest."""
        if not self._exists():
            return []
        with self._locked():
            return self._sweep()

    def _add(self, folder: Path) -> None:
        shutil.rmtree(folder, ignore_errors=True)
        if len(self._folders()) >= self._limit and len(self._sweep()) >= self._limit:
            raise TooManySessions(f"{self._limit} sessions are open, which is the limit (option.max_sessions)")
        folder.mkdir()

    def _folders(self) -> list[Path]:
        return [folder for folder in self.root.iterdir() if HASHED.fullmatch(folder.name)]

    def _sweep(self) -> list[Path]:
        kept = []
        for folder in self._folders():
            if _read_record(folder):
                kept.append(folder)
            else:
                shutil.rmtree(folder, ignore_errors=True)
        return kept

    def _exists(self) -> bool:
        """Values are pickles, so a folder that another user could have filled is refused."""
        try:
            status = self.root.lstat()
        except FileNotFoundError:
            return False
        if status.st_uid != os.getuid() or status.st_mode & 0o022:
            raise PermissionError(f"{self.root} is not private to this user (option.sessions_path)")
        return True

    @contextmanager
    def _locked(self) -> Iterator[None]:
        self.root.mkdir(0o700, parents=True, exist_ok=True)
        self._exists()
        with (self.root / "lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield
