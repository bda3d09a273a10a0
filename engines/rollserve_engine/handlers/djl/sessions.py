"""DJL's `SessionManager`: what a handler keeps between the requests of one session."""

import pickle
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

from ...protocol.config import SessionsConfig
from ...storage import sessions
from ...storage.sessions import SessionStore, checked_id


class Session:
    def __init__(self, session_id: str, store: SessionStore) -> None:
        self.session_id, self._store = session_id, store
        self.files_path = str(store.folder(session_id))

    def _file(self, key: str) -> Path:
        if not isinstance(key, str) or not key:
            raise ValueError(f"a session's key must be a non-empty string, not {key!r}")
        return Path(self.files_path, sessions.hashed(key))

    def _file_to_write(self, key: str) -> Path:
        if not self._store.find(self.session_id):
            raise ValueError("the session has been closed, or has expired")
        return self._file(key)

    def put(self, key: str, value: Any) -> None:
        sessions.write_whole(self._file_to_write(key), pickle.dumps(value))

    def get(self, key: str, d: Any = None) -> Any:
        try:
            data = self._file(key).read_bytes()
        except FileNotFoundError:
            return d
        return pickle.loads(data)

    def get_as_numpy(self, key: str, shape: Any, dtype: Any = "float32", create: bool = False) -> Any:
        """An array that is mapped from its file, so every worker sees what is written to it. `create` gives zeros."""
        import numpy

        file = self._file_to_write(key)
        if create:
            sessions.write_whole(file, b"")  # A new file, since to shorten one that is mapped crashes its readers.
        elif not file.exists():
            raise FileNotFoundError(f"the session has no array {key!r}; make it with create=True")
        return numpy.memmap(file, dtype=dtype, mode="r+", shape=shape)

    def remove(self) -> bool:
        return self._store.remove(self.session_id)


class SessionManager:
    configured: ClassVar[SessionsConfig | None] = None  # by the worker, so that it shares the front end's sessions

    def __init__(self, properties: Mapping[str, Any] | None = None) -> None:
        """The properties count only outside a server, as in a handler's own tests."""
        config = self.configured or _config_from(properties or {})
        self.expiration, self.sessions_path = config.expiration, config.root
        self._store = SessionStore(config)

    def create_session(self) -> Session:
        session_id = str(uuid.uuid4())
        self._store.claim(session_id, None)
        return Session(session_id, self._store)

    def get_session(self, session_id: str) -> Session | None:
        session_id = checked_id(session_id)
        return Session(session_id, self._store) if self._store.find(session_id) else None

    def close_session(self, session_id: str) -> None:
        self._store.remove(checked_id(session_id))


def _config_from(properties: Mapping[str, Any]) -> SessionsConfig:
    parent = properties.get("sessions_path")
    return SessionsConfig(
        str(sessions.sessions_root(Path(parent) if parent else None)),
        float(properties.get("sessions_expiration", sessions.DEFAULT_EXPIRATION)),
        int(properties.get("max_sessions", sessions.DEFAULT_LIMIT)),
    )
