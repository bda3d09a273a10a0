"""Keeps compiled kernels on disk, so that a later process need not write or compile them."""

import hashlib
import pickle
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

DIGEST_BYTES = hashlib.sha256().digest_size


class Compiled(NamedTuple):
    code: bytes  # an object file
    parameters: dict[str, str]


class ObjectCache:
    """`folder` must be one for this source and this processor. Without one, nothing is kept."""

    folder: Path | None = None

    def _file(self, key: str) -> Path:
        assert self.folder
        return self.folder / hashlib.sha256(key.encode()).hexdigest()

    def read(self, key: str) -> Compiled | None:
        if self.folder:
            with suppress(OSError):
                stored = self._file(key).read_bytes()
                if hashlib.sha256(data := stored[DIGEST_BYTES:]).digest() == stored[:DIGEST_BYTES]:
                    return Compiled(*pickle.loads(data))
        return None

    def write(self, key: str, compiled: Compiled) -> None:
        if self.folder:
            data = pickle.dumps(tuple(compiled))
            with suppress(OSError), tempfile.TemporaryDirectory(dir=self.folder) as scratch:
                (file := Path(scratch, "kernel")).write_bytes(hashlib.sha256(data).digest() + data)
                file.replace(self._file(key))


OBJECT_CACHE = ObjectCache()
