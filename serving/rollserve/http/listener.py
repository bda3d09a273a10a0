"""One address that the server listens on."""

import asyncio
import contextlib
import errno
import os
import socket
import stat
from collections.abc import Iterator
from typing import Any

import uvicorn
from starlette.types import ASGIApp

from ..config.properties import ConfigError
from ..config.server import ServerConfig
from ..config.settings.value_types import Address
from .connection import GuardedConnection

BACKLOG = 2048
KEEP_ALIVE = 75  # longer than the 60 s of common load balancers, so that they close first
SHUTDOWN_TIMEOUT = 1  # seconds for final records to reach their clients


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # Signals are ours: the models drain while the port still answers.


def _remove_stale_socket(path: str) -> None:
    """A killed server leaves its socket file behind. One that still answers is another server's."""
    with contextlib.suppress(FileNotFoundError), socket.socket(socket.AF_UNIX) as probe:
        if stat.S_ISSOCK(os.lstat(path).st_mode) and probe.connect_ex(path) == errno.ECONNREFUSED:
            os.unlink(path)


def _resolve(address: Address) -> tuple[socket.AddressFamily, Any]:
    found = socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)
    family, *_, place = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    return family, place


def overlaps(one: Address, other: Address) -> bool:
    """Whether two addresses, however they are spelt, are one port or one file. Binding both would not fail."""
    if "unix" in (one.scheme, other.scheme):
        return one.scheme == other.scheme and os.path.realpath(one.host) == os.path.realpath(other.host)
    if one.port != other.port or not one.port:
        return False
    try:
        hosts = {_resolve(address)[1][0] for address in (one, other)}
    except OSError:  # Binding it will say so.
        return False
    return len(hosts) == 1 or "::" in hosts or ("0.0.0.0" in hosts and all(":" not in host for host in hosts))


def _unusable(address: Address, error: OSError) -> ConfigError:
    hint = "; choose another with --port" if error.errno == errno.EADDRINUSE and address.port else ""
    return ConfigError(f"cannot listen on {address}: {error.strerror or error}{hint}")


def _bind(address: Address) -> socket.socket:
    if address.scheme == "unix":
        _remove_stale_socket(address.host)
        bound = socket.socket(socket.AF_UNIX)
        bound.bind(address.host)
        return bound
    family, place = _resolve(address)
    bound = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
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
            timeout_graceful_shutdown=SHUTDOWN_TIMEOUT,
        )
        options.load()
        if address.scheme == "https":
            from .tls import tls_context  # Importing cryptography costs time and memory.

            options.ssl = tls_context(config)
        try:
            self._socket = _bind(address)
        except OSError as error:
            raise _unusable(address, error) from error
        self.address = address if address.scheme == "unix" else address._replace(port=self._socket.getsockname()[1])
        self._server = _Server(options)
        self._serving: asyncio.Task[None] | None = None

    def open(self) -> None:
        try:
            self._socket.listen(BACKLOG)
        except OSError as error:  # Until a socket listens, another server can take its port.
            raise _unusable(self.address, error) from error
        self._serving = asyncio.create_task(self._server.serve([self._socket]))

    async def close(self) -> None:
        self._server.should_exit = True
        if self._serving:
            await self._serving
        self._socket.close()
        if self.address.scheme == "unix":
            with contextlib.suppress(FileNotFoundError):
                os.unlink(self.address.host)
