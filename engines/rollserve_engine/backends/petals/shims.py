"""Makes Petals importable, and configures its daemons. Whatever imports Petals or hivemind comes after `apply()`."""

import functools
import importlib
import logging
import os
import warnings
from pathlib import Path
from typing import Any

# Petals imports these from the top of hivemind, where they no longer are.
MOVED = {
    "p2p": "P2P P2PContext PeerID",
    "compression": "serialize_torch_tensor deserialize_torch_tensor deserialize_tensor_stream",
    "utils": "get_logger get_dht_time MSGPackSerializer TensorDescriptor TimedStorage MAX_DHT_TIME_DISCREPANCY_SECONDS",
    "utils.asyncio": "anext",
    "utils.nested": "nested_compare nested_flatten nested_pack",
    "utils.tensor_descr": "BatchTensorDescriptor",
}
# For every libp2p daemon. By default it asks the router to open a port, has strangers dial back, and looks for relays.
NO_NAT_OR_RELAY: dict[str, Any] = dict.fromkeys(("nat_port_map", "auto_nat", "use_relay", "use_auto_relay"), False)
SOCKETS, SOCKET_PREFIX = Path("/tmp"), "rollserve-p2p-"  # not TMPDIR: a socket's path must be short


@functools.cache
def apply(log_level: str = "CRITICAL") -> None:
    os.environ.setdefault("HIVEMIND_LOGLEVEL", log_level)
    logging.getLogger("petals").setLevel(os.environ["HIVEMIND_LOGLEVEL"])
    logging.getLogger("asyncio").setLevel(logging.CRITICAL)
    warnings.simplefilter("ignore")

    import hivemind

    for module, names in MOVED.items():
        for name in names.split():
            setattr(hivemind, name, getattr(importlib.import_module(f"hivemind.{module}"), name))
    hivemind.utils.logging.use_hivemind_log_handler = lambda where: None  # or Petals takes over the root logger
    hivemind.P2P._UNIX_SOCKET_PREFIX = f"/unix{SOCKETS}/{SOCKET_PREFIX}{os.getpid()}-"
    _remove_dead_sockets()


def _remove_dead_sockets() -> None:
    """A daemon that is killed leaves its socket behind."""
    for file in SOCKETS.glob(f"{SOCKET_PREFIX}*.sock"):
        try:
            try:
                os.kill(int(file.name.removeprefix(SOCKET_PREFIX).partition("-")[0]), 0)
            except ProcessLookupError:
                file.unlink()
        except (OSError, ValueError):  # It is another user's.
            continue
