"""One address that the server listens on."""

import asyncio
import contextlib
import errno
import os
import socket
import stat
from collections.abc import Iterator

import uvicorn
from starlette.types import ASGIApp

from ..config.entries import ConfigError
from ..config.kinds import Address
from ..config.server import ServerConfig
from .connection import GuardedConnection

BACKLOG = 2048
KEEP_ALIVE = 75  # longer than the 60 s of common load balancers, so that they close first
LAST_WRITES = 1  # seconds for final records to reach their clients


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # Signals are ours: the models drain while the port still answers.


def _remove_stale_socket(path: str) -> None:
    """A killed server leaves its socket file behind. One that still answers is another server's."""
    with contextlib.suppress(FileNotFoundError), socket.socket(socket.AF_UNIX) as probe:
        if stat.S_ISSOCK(os.lstat(path).st_mode) and probe.connect_ex(path) == errno.ECONNREFUSED:
            os.unlink(path)


def _bind(address: Address) -> socket.socket:
    if address.scheme == "unix":
        _remove_stale_socket(address.host)
        bound = socket.socket(socket.AF_UNIX)
        bound.bind(address.host)
        return bound
    found = socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)
    family, kind, protocol, _, place = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    bound = socket.socket(family, kind, protocol)
    bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    bound.bind(place)
    return bound


class Listener:
    def __init__(self, address: Address, app: ASGIApp, config: ServerConfig) -> None:
        """Takes the address at once, so that a clash is told before any model loads."""
        connection = type("Connection", (GuardedConnection,), {"settings": config.settings})
        options = uvicorn.Config(
            app,
            http=connection,
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            server_header=False,
            proxy_headers=False,
            backlog=BACKLOG,
            timeout_keep_alive=KEEP_ALIVE,
            timeout_graceful_shutdown=LAST_WRITES,
        )
        options.load()
        if address.scheme == "https":
            from .tls import tls_context  # Importing cryptography costs time and memory.

            options.ssl = tls_context(config)
        try:
            self._socket = _bind(address)
        except OSError as error:
            hint = "; choose another with --port" if error.errno == errno.EADDRINUSE and address.port else ""
            raise ConfigError(f"cannot listen on {address}: {error.strerror or error}{hint}") from error
        self.address = address if address.scheme == "unix" else address._replace(port=self._socket.getsockname()[1])
        self._server = _Server(options)
        self._serving: asyncio.Task[None] | None = None

    def open(self) -> None:
        self._socket.listen(BACKLOG)
        self._serving = asyncio.create_task(self._server.serve([self._socket]))

    async def close(self) -> None:
        self._server.should_exit = True
        if self._serving:
            await self._serving
        self._socket.close()
        if self.address.scheme == "unix":
            with contextlib.suppress(FileNotFoundError):
                os.unlink(self.address.host)
