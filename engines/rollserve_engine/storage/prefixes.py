"""The prefix cache on disk: a file for each block, which any number of workers and models share a folder for.

A file's name is a digest of all that its bytes depend on, the format included. It holds the bytes, then their CRC-32.
Its time is that of its last use.
"""

import hashlib
import os
import re
import tempfile
import zlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from .cache import WrongOwner

VERSION = 1
CRC_BYTES = 4
OURS = re.compile(r"([0-9a-f]{40}|tmp\w+)\.block")
SLACK = 0.05  # The folder is measured after each such share of its limit is written.


class PrefixStore:
    """Only one thread may write."""

    def __init__(self, folder: Path, max_bytes: int, model_key: str) -> None:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        if folder.stat().st_mode & 0o002:
            raise WrongOwner(f"anyone can write to {folder}, and so change a model's answers")
        self._folder, self._max_bytes, self._key = folder, max_bytes, f"{VERSION} {model_key}".encode()
        self._unreadable: set[str] = set()
        self._room = 0  # what may be written before the folder is measured again

    def file_of(self, kind: int, content_hash: bytes) -> str:
        name = hashlib.blake2b(self._key + bytes([kind]) + content_hash, digest_size=20).hexdigest()
        return f"{self._folder}/{name}.block"

    def has(self, file: str) -> bool:
        return file not in self._unreadable and os.path.exists(file)

    def read(self, file: str, parts: Sequence[memoryview]) -> bool:
        """Fills `parts`, or returns False."""
        with suppress(OSError), open(file, "rb") as opened:
            is_whole = all(opened.readinto(part) == len(part) for part in parts)
            if is_whole and opened.read() == _crc(parts):
                return True
        self._unreadable.add(file)
        return False

    def touch(self, file: str, used: int) -> bool:
        """Whether it is there. `used` is a time in nanoseconds."""
        try:
            os.utime(file, ns=(used, used))
        except OSError:
            return False
        return file not in self._unreadable

    def write(self, file: str, parts: Sequence[memoryview], used: int) -> None:
        size = sum(map(len, parts)) + CRC_BYTES
        if size > self._room:
            self._evict(max(size, int(self._max_bytes * SLACK)), used)
        if size > self._room:
            return
        self._room -= size
        descriptor, scratch = tempfile.mkstemp(".block", dir=self._folder)
        try:
            with open(descriptor, "wb") as opened:
                opened.writelines([*parts, _crc(parts)])
            os.replace(scratch, file)
        except OSError:
            Path(scratch).unlink(missing_ok=True)
            raise
        self._unreadable.discard(file)
        self.touch(file, used)

    def _evict(self, wanted: int, used: int) -> None:
        """Only what was used earlier, so a prefix that is too long keeps its beginning."""
        files = []
        for entry in os.scandir(self._folder):
            with suppress(OSError):
                if OURS.fullmatch(entry.name):
                    files.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.path))
        free = self._max_bytes - sum(size for _, size, _ in files)
        for modified, size, file in sorted(files):
            if free >= wanted or modified > used:
                break
            with suppress(FileNotFoundError):
                os.unlink(file)
            free += size
        self._room = min(free, wanted)


def _crc(parts: Sequence[memoryview]) -> bytes:
    crc = 0
    for part in parts:
        crc = zlib.crc32(part, crc)
    return crc.to_bytes(CRC_BYTES)
