"""Holds the saved state while the server runs, and writes it after each change."""

import asyncio
import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from ...artifacts.locations import Source, local_path, scheme_of, without_suffix
from ...config.properties import refuse_errors
from ...config.server import ServerConfig
from ...errors import NotSaved
from ..registration import ModelRegistration
from ..store import model_name
from .directory import StateDirectory
from .document import encode
from .records import Key, SavedModel
from .restoring import Restored, restore, without_secrets

log = logging.getLogger("rollserve.state")

RETRY_INTERVAL = 2.0


class StateKeeper:
    def __init__(self, directory: StateDirectory, config: ServerConfig) -> None:
        """Blocks. Raises ConfigError if the directory is in use, or if its file cannot be understood."""
        refuse_errors(directory.examine()[1])  # so that a bad path is told as `check` tells it
        directory.lock()
        self._state, self._findings = directory.examine()  # Only now can nobody else write.
        refuse_errors(self._findings)
        self._directory, self._config = directory, config
        self._startup_urls: dict[Key, str] = {}
        self._writer = ThreadPoolExecutor(1, "state")  # One thread keeps the writes in order.
        self._written = encode(self._state)
        self._retrying: asyncio.Task[None] | None = None
        self.failure: str | None = None  # why the file is behind

    def restore(self, startup: Sequence[Source]) -> Restored:
        self._startup_urls = {_key(source): source.url for source in startup}
        found = restore(self._state, startup, self._config, str(self._directory.file))
        return replace(found, findings=[*self._findings, *found.findings])

    def record_of(self, source: Source) -> SavedModel:
        """For a model that the server loads by itself."""
        return self._state.models.setdefault(_key(source), SavedModel())

    def returned(self, source: Source) -> None:
        """`--watch` has loaded it, so it is no longer removed."""
        self._state.removed.pop(_key(source), None)

    def holds_secret(self, url: str) -> bool:
        return bool(scheme_of(url)) and without_secrets(url, self._config) != url.replace(" ", "%20")

    def registered(self, source: Source, given: ModelRegistration, record: SavedModel) -> None:
        """A path is made absolute, since the next server may start in another directory."""
        path = local_path(given.url, self._config.home) if source.path else None
        record.registration = replace(given, url=str(path)) if path else given
        self._state.models[_key(source)] = record

    def removed(self, source: Source, *, was_registered: bool) -> None:
        """If the next start would bring a model of this name, that is left out."""
        key = _key(source)
        self._state.models.pop(key, None)
        url = source.url if not was_registered or self._is_in_store(source) else None
        if url := self._startup_urls.get(key, url):
            self._state.removed[key] = without_secrets(url, self._config)

    def gone(self, source: Source, served: SavedModel | None) -> None:
        """Its files have left the store, so a model that takes its place starts afresh."""
        key = _key(source)
        if self._startup_urls.get(key) == source.url:
            del self._startup_urls[key]
        if self._state.removed.get(key) == without_secrets(source.url, self._config):
            del self._state.removed[key]
        if (record := self._state.models.get(key)) and (record is served or not record.registration):
            del self._state.models[key]

    def _is_in_store(self, source: Source) -> bool:
        """Under the name that a scan would give it."""
        path, store = source.path, self._config.home / self._config.settings.model_store
        return bool(
            path and path.is_relative_to(store) and _key(source) == (model_name(without_suffix(path.name)), None)
        )

    async def save(self, done: str) -> None:
        """Returns once all changes so far are on disk. `done` says what the last one was, for the error."""
        if not await self._write():
            error = NotSaved(
                f"{done.rstrip('.')}, but that is not saved, and a restart would undo it: {self.failure}; "
                "the server keeps trying"
            )
            log.error("%s", error)
            if not self._retrying or self._retrying.done():
                self._retrying = asyncio.create_task(self._retry())
            raise error

    async def close(self) -> None:
        if self.failure and not await self._write():
            log.error("The latest changes of the management API are lost: %s", self.failure)

    async def _retry(self) -> None:
        while self.failure:
            await asyncio.sleep(RETRY_INTERVAL)
            await self._write()
        log.info("All changes are now saved in %s", self._directory.file)

    async def _write(self) -> bool:
        data = encode(self._state)
        return await asyncio.shield(asyncio.wrap_future(self._writer.submit(self._write_blocking, data)))

    def _write_blocking(self, data: bytes) -> bool:
        try:
            if data != self._written or self.failure:
                self._directory.write(data)
        except OSError as error:
            self.failure = f"cannot write {self._directory.file}: {error.strerror}"
            return False
        self._written, self.failure = data, None
        return True


def _key(source: Source) -> Key:
    return source.name, source.version
