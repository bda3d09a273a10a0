"""Joins a running Ray cluster. This is the only module here that can be imported without Ray."""

import asyncio
import logging
import os
import socket
from importlib.util import find_spec
from typing import Any

from ...config.properties import ConfigError
from ...threads import in_thread
from ..launcher import Launcher

PROBE_TIMEOUT = 3
JOIN_TIMEOUT = 30

log = logging.getLogger("rollserve.cluster")


def _log_notice(notice: dict[str, Any], **options: object) -> None:
    """Ray would print it on our standard output, in colour, with pages of its own log."""
    log.warning("Ray says: %s", " ".join(notice["lines"]).partition("\n")[0])


def _join(address: str) -> Launcher:
    host, _, port = address.rpartition(":")
    host = host.strip("[]")
    try:  # Ray itself would keep trying for minutes.
        socket.create_connection((host, int(port)), PROBE_TIMEOUT).close()
    except OSError as error:
        raise ConfigError(f"ray_address: nothing answers at {address} ({error}); start the cluster first") from error

    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    os.environ["RAY_ENABLE_AUTO_CONNECT"] = "0"  # or a call while disconnected would start a local cluster
    os.environ["RAY_DISABLE_FAILURE_SIGNAL_HANDLER"] = "1"  # it would take SIGTERM from the server
    # Or it seeks a route to a public resolver, and swaps a loopback address for that route's.
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    import ray

    ray._private.worker.print_to_stdstream = _log_notice  # type: ignore[assignment]
    try:
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except Exception as error:
        raise ConfigError(f"ray_address: cannot join the cluster at {address}: {error.__cause__ or error}") from error
    from .launcher import RayLauncher

    return RayLauncher()


async def connect(address: str) -> Launcher:
    if not find_spec("ray"):
        raise ConfigError('ray_address is set, but Ray is not installed: run pip install ".[ray]"')
    try:
        async with asyncio.timeout(JOIN_TIMEOUT):
            return await in_thread(lambda: _join(address))
    except TimeoutError:
        raise ConfigError(
            f"ray_address: could not join the cluster at {address} in {JOIN_TIMEOUT} s. It must be the address of "
            f"Ray's head, and this machine must be one of the nodes: ray start --address={address}"
        ) from None
