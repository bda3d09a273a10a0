"""One model's stateful sessions: whose each is, when it ends, and its copy in S3."""

import asyncio
import logging
import uuid
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial
from typing import TYPE_CHECKING, TypeVar

from rollserve_engine.protocol.config import SessionsConfig
from rollserve_engine.storage.sessions import Record, SessionStore, TooManySessions, hashed

from ..errors import InvalidInput, QueueFull, ServingError, Unavailable
from ..threads import in_thread

if TYPE_CHECKING:
    from ..artifacts.session_backup import SessionBackup

log = logging.getLogger("rollserve.model")

T = TypeVar("T")
SWEEP_EVERY = 60  # seconds


class Sessions:
    """An owner is a key's name, or None for any other caller."""

    def __init__(self, name: str, config: SessionsConfig, s3url: str | None, on_open: Callable[[], None]) -> None:
        self._name, self._s3url, self._on_open = name, s3url, on_open
        self._store, self._sweep_every = SessionStore(config), min(SWEEP_EVERY, max(1, config.expiration))
        self._sweeper = asyncio.create_task(self._sweep())

    async def open(
        self, owner: str | None, session_id: str | None = None, expires: float | None = None
    ) -> tuple[str, float]:
        """Its id, and when it expires. A handler that has opened it gives its own."""
        session_id = session_id or str(uuid.uuid4())
        record = await self._run(partial(self._store.claim, session_id, owner or "", expires))
        self._on_open()
        return session_id, record.expires

    async def check(self, session_id: str, owner: str | None) -> None:
        """Another key's session looks like one that does not exist."""
        record = await self._run(partial(self._find, session_id, owner or ""))
        if not record or record.owner != (owner or ""):
            raise InvalidInput(f"the session {session_id} is unknown, closed or expired (option.sessions_expiration)")

    async def close(self, session_id: str) -> None:
        if self._s3url:  # First, or the next request would bring it back.
            await self._run(partial(self._with_backup, lambda backup: backup.delete(hashed(session_id))))
        await self._run(partial(self._store.remove, session_id))

    async def stop(self) -> None:
        """Once the workers are gone. The sessions stay, for the model that may take this one's place."""
        if self._sweeper.cancel() and self._s3url:
            try:
                await self._run(self._save_all)
            except ServingError as error:
                log.error("%s: its sessions were not saved: %s", self._name, error)

    def _save_all(self) -> None:
        for folder in self._store.sweep():
            with suppress(FileNotFoundError):  # It was closed meanwhile, through another version.
                self._with_backup(lambda backup, folder=folder: backup.save(folder))  # type: ignore[misc]

    def _find(self, session_id: str, owner: str) -> Record | None:
        record = self._store.find(session_id)
        if not record and self._s3url:
            record = self._store.restore(
                session_id, lambda folder: self._with_backup(lambda backup: backup.fetch(hashed(session_id), folder))
            )
        return self._store.claim(session_id, owner) if record and record.owner is None else record

    @cached_property
    def _backup(self) -> "SessionBackup":
        from ..artifacts.session_backup import SessionBackup

        assert self._s3url
        return SessionBackup(self._s3url, self._name)

    def _with_backup(self, call: Callable[["SessionBackup"], None]) -> None:
        from ..artifacts.session_backup import ERRORS  # boto3 is an extra.

        try:
            call(self._backup)
        except ERRORS as error:
            raise Unavailable(f"option.sessions_s3url cannot be used: {error}") from error

    async def _run(self, call: Callable[[], T]) -> T:
        try:
            return await in_thread(call)
        except TooManySessions as error:
            raise QueueFull(str(error)) from None
        except OSError as error:
            raise Unavailable(f"sessions cannot be stored (option.sessions_path): {error}") from error

    async def _sweep(self) -> None:
        while True:
            with suppress(ServingError):  # The next request that needs a session reports it.
                await self._run(self._store.sweep)
            await asyncio.sleep(self._sweep_every)
