"""The cache of downloads and unpacked archives, with its limits on size."""

import contextlib
import shutil
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

from rollserve_engine.storage.cache import CacheEntry, Report, WrongOwner, cache_directory, private_folder

from ..config.settings.value_types import MB
from ..errors import LoadFailed


def offline_error(what: object) -> LoadFailed:
    return LoadFailed(f"{what} cannot be downloaded in offline mode (DJL_OFFLINE)", "name a copy on this machine")


@dataclass
class Downloads:
    """One model's use of the cache. It holds a lease on each download that the model got."""

    folder: Path = field(default_factory=lambda: cache_directory("downloads", "SERVING_DOWNLOAD_DIR"))
    limit_mb: int | None = None  # max_unpacked_size_mb
    offline: bool = False
    _leases: list[BinaryIO] = field(default_factory=list)

    def check_online(self, what: object) -> None:
        if self.offline:
            raise offline_error(what)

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
    def lock(self, name: str, key: object, report: Report) -> Iterator[CacheEntry]:
        """The entry of the source that `key` identifies. `name` is for messages."""
        try:
            entry = CacheEntry(private_folder(self.folder, name, key), report, self._leases)
            with entry.lock(f"waiting for another fetch of {name}"):
                yield entry
        except WrongOwner as error:
            raise LoadFailed(f"{error}; remove it, or set download_dir") from None
        except OSError as error:
            raise LoadFailed(f"cannot store {name} in {self.folder} (download_dir): {error}") from error

    def release(self) -> None:
        """From now on, the fetch of a newer version may remove these files."""
        while self._leases:
            self._leases.pop().close()


# A model sets this in the thread that fetches its files. Without one, as on a Ray node, leases last until we exit.
_current: ContextVar[Downloads] = ContextVar("downloads")
_process_leases: list[BinaryIO] = []


def use_downloads(downloads: Downloads) -> None:
    _current.set(downloads)


def current_downloads() -> Downloads:
    return _current.get(None) or Downloads(_leases=_process_leases)
