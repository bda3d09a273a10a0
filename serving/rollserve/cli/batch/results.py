"""A batch's output file, whose whole lines are the record of what is done."""

import fcntl
import hashlib
import json
import os
import re
from pathlib import Path

from ...config.properties import ConfigError
from .requests import RequestsFile

FORMAT_VERSION = 1
FAILURE = re.compile(rb'\{"code": [45]\d\d, "error": "')


class ResultsFile:
    """While a run is unfinished, a file beside its output says which input and model it belongs to."""

    def __init__(self, path: Path, requests: RequestsFile, model: str, overwrite: bool) -> None:
        if path.exists() and (path.samefile(requests.path) or not path.is_file()):
            raise ConfigError(f"the output {path} must be a regular file, and not the input")
        with requests.path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        identity = {"version": FORMAT_VERSION, "input_sha256": digest, "model": model}
        if requests.is_indented:  # Version 0.1.0 took each of its lines for a request, so its count is not ours.
            identity["indented"] = True
        self._marker = path.with_name(f"{path.name}.resume")
        self._file = path.open("a+b")
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ConfigError(f"another run is writing {path}") from None
        self._identity, self._fresh = identity, overwrite or not path.stat().st_size
        if not self._fresh:
            self._check_resumable(path, identity)
        self.done = self.failed = 0

    def begin(self) -> None:
        """Only once the model has loaded, so that a failed load costs no earlier results."""
        if self._fresh:
            self._file.truncate(0)
            self._marker.write_text(json.dumps(self._identity) + "\n")
        self._keep_whole_lines()

    def _check_resumable(self, path: Path, identity: dict[str, object]) -> None:
        try:
            recorded = json.loads(self._marker.read_bytes())
        except (OSError, ValueError):
            raise ConfigError(f"{path} exists, and is not an unfinished run's; --overwrite replaces it") from None
        if recorded != identity:
            raise ConfigError(f"{path} was begun with another input or model; --overwrite starts again")

    def _keep_whole_lines(self) -> None:
        self._file.seek(0)
        size = 0
        for line in self._file:
            if not line.endswith(b"\n") or b"\0" in line:  # A power cut can leave zeros.
                break
            self._count(line)
            size += len(line)
        self._file.truncate(size)

    def _count(self, line: bytes) -> None:
        self.done += 1
        self.failed += bool(FAILURE.match(line))

    def write(self, line: bytes) -> None:
        self._file.write(line)
        self._file.flush()
        self._count(line)

    def finish(self) -> None:
        os.fsync(self._file.fileno())
        self._marker.unlink()
