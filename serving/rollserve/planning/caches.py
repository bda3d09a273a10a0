"""Where a model's workers keep their caches and sessions on disk."""

from pathlib import Path

from rollserve_engine.protocol.config import CacheDirectory, SessionsConfig
from rollserve_engine.storage.cache import cache_directory
from rollserve_engine.storage.sessions import sessions_root

from ..config.server import ServerConfig
from ..config.settings.model import ModelSettings
from ..config.settings.value_types import MB


def packed_cache_root(server: ServerConfig) -> Path:
    given = server.settings.packed_cache_dir
    return (
        (server.home / Path(given).expanduser()).absolute()
        if given
        else cache_directory("packed", "ROLLSERVE_PACKED_DIR")
    )


def packed_cache(server: ServerConfig) -> CacheDirectory | None:
    size = server.settings.packed_cache_size_mb
    return CacheDirectory(str(packed_cache_root(server)), size * MB) if size else None


def sessions_of(name: str, settings: ModelSettings, server: ServerConfig) -> SessionsConfig:
    """Servers share a model's sessions only if they have one home, or are given one path."""
    if given := settings.sessions_path:
        root = sessions_root((server.home / Path(given).expanduser()).absolute(), name)
    else:
        root = sessions_root(None, name, str(server.home.absolute()))
    return SessionsConfig(str(root), settings.sessions_expiration, settings.max_sessions)


def prefix_cache(server: ServerConfig) -> CacheDirectory | None:
    if not (given := server.settings.prefix_cache_dir):
        return None
    folder = (server.home / Path(given).expanduser()).absolute()
    return CacheDirectory(str(folder), server.settings.prefix_cache_size_mb * MB)
