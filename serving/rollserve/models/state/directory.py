"""`state_dir` on disk: its lock, and its one file. All of it blocks."""

import contextlib
import fcntl
import os
import shutil
from pathlib import Path

from ...config.findings import Finding, error, warning
from ...config.properties import ConfigError
from ...config.server import ServerConfig
from .document import Damaged, TooNew, decode
from .records import SavedState


class StateDirectory:
    def __init__(self, path: Path, origin: str) -> None:
        """`origin` is where the setting was given."""
        self.path, self.file, self._origin = path, path / "state.json", origin

    @classmethod
    def of(cls, config: ServerConfig) -> "StateDirectory | None":
        settings = config.settings
        if not settings.state_dir or settings.sagemaker_multi_model:
            return None
        return cls(config.home / os.path.expanduser(settings.state_dir), config.resolved.origin("state_dir"))

    def lock(self) -> None:
        """Makes the directory, and holds it until this process ends."""
        try:
            missing = [folder for folder in (self.path, *self.path.parents) if not folder.exists()]
            self.path.mkdir(0o700, parents=True, exist_ok=True)
            for folder in missing:
                _sync(folder.parent)
            # A read-only disk has no room for a file, and NFS shows other machines only the locks on files.
            descriptors = [os.open(self.path, os.O_RDONLY)]
            with contextlib.suppress(OSError):
                descriptors.append(os.open(self.path / "lock", os.O_RDWR | os.O_CREAT, 0o600))
            for descriptor in descriptors:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            problem = f"another server is using the state_dir {self.path}"
            raise ConfigError(problem, "stop it, or give each server its own", origin=self._origin) from None
        except OSError as failure:
            raise ConfigError(
                f"cannot use the state_dir {self.path}: {failure.strerror}", origin=self._origin
            ) from None

    def examine(self) -> tuple[SavedState, list[Finding]]:
        """What is saved, and what is wrong. Writes nothing."""
        nearest = next(folder for folder in (self.path, *self.path.parents) if os.path.lexists(folder))
        if not os.path.isdir(nearest):
            return SavedState(), [error(self._origin, f"state_dir: {nearest} is not a directory", "correct the path")]
        findings = []
        if not os.access(nearest, os.W_OK) or not shutil.disk_usage(nearest).free:
            why = "on a full disk" if os.access(nearest, os.W_OK) else "read-only"
            problem, fix = (
                f"state_dir: no change can be saved, since {nearest} is {why}",
                "mend that, or choose another",
            )
            findings.append((warning if nearest == self.path else error)(self._origin, problem, fix))
        fix = "mend it, or move it away to start without the saved changes"
        try:
            return decode(self.file.read_bytes()), findings
        except TooNew as failure:
            problem, fix = f"a newer rollserve wrote it: {failure}", "upgrade, or choose another state_dir"
        except Damaged as failure:
            problem = f"it is damaged: {failure}"
        except OSError as failure:
            if isinstance(failure, FileNotFoundError) and not os.path.lexists(self.file):
                return SavedState(), findings
            problem = f"cannot read it: {failure.strerror}"
        return SavedState(), [*findings, error(str(self.file), problem, fix)]

    def write(self, data: bytes) -> None:
        """Whenever the process or the power fails, the file is the old one or the new one, whole."""
        scratch = self.path / "state.json.new"
        try:
            with open(scratch, "wb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            os.replace(scratch, self.file)
        except OSError:
            with contextlib.suppress(OSError):
                scratch.unlink()
            raise
        _sync(self.path)


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
