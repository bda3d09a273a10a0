"""Gives the ranks of one machine a region of memory in common.

It is a memfd, passed over a Unix socket with an abstract name. Neither is in any file system, so /dev/shm does not
limit it, and it ends with the last rank, however that ends. Only its own network namespace can reach the socket.
"""

import ctypes
import logging
import mmap
import os
import secrets
import socket
import struct
from collections.abc import Callable

from torch import distributed

from ...kernels.cpu.shared_memory import SharedMemoryCollectives, region_bytes
from ...protocol.config import EngineConfig

log = logging.getLogger(__name__)

ADDRESS_KEY = "shared memory"
MFD_CLOEXEC = 1
CREDENTIALS = struct.Struct("iII")  # process, user and group


def _is_own_user(connection: socket.socket) -> bool:
    """An abstract name has no permissions, and the region holds what the prompts say."""
    _, user, _ = CREDENTIALS.unpack(connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, CREDENTIALS.size))
    return bool(user == os.getuid())


def _memfd() -> int:
    """Through the C library, since conda's Pythons are built without `os.memfd_create`."""
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"rollserve ranks", MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), f"memfd_create: {os.strerror(ctypes.get_errno())}")
    return descriptor


def _offer(listener: socket.socket, address: bytes, ranks: int) -> list[int]:
    """The region's descriptor, and an eventfd for each rank. Nothing, if a sandbox forbids any of it."""
    try:
        listener.bind(address)
        listener.listen()
        os.ftruncate(region := _memfd(), region_bytes(ranks))
        return [region, *(os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK) for _ in range(ranks))]
    except OSError as error:
        log.warning("The ranks cannot share memory, which makes them much slower: %s", error)
        return []


def _hand_out(listener: socket.socket, descriptors: list[int], ranks: int) -> list[int]:
    connections: list[int] = []
    while len(connections) < ranks - 1:
        with listener.accept()[0] as connection:
            if _is_own_user(connection):
                socket.send_fds(connection, [b"."], descriptors)
                connections.append(connection.detach())
    return connections


def share_memory(
    config: EngineConfig, store: distributed.Store, all_agree: Callable[[bool], bool]
) -> SharedMemoryCollectives | None:
    """None, on every rank, if some rank is elsewhere or the system has no means for it."""
    if config.rank == 0:
        store.set(ADDRESS_KEY, f"rollserve-{secrets.token_hex(16)}")
    address = b"\0" + store.get(ADDRESS_KEY)
    with socket.socket(socket.AF_UNIX) as own:
        own.settimeout(config.rank_timeout)
        descriptors = _offer(own, address, config.ranks) if config.rank == 0 else []
        if not all_agree(config.rank > 0 or bool(descriptors)):
            return None
        if not all_agree(config.rank == 0 or (own.connect_ex(address) == 0 and _is_own_user(own))):
            for descriptor in descriptors:
                os.close(descriptor)
            return None
        if config.rank == 0:
            sockets = _hand_out(own, descriptors, config.ranks)
        else:
            descriptors, sockets = socket.recv_fds(own, 1, 1 + config.ranks)[1], [own.detach()]
    region, *events = descriptors
    mapping = mmap.mmap(region, region_bytes(config.ranks))
    os.close(region)
    return SharedMemoryCollectives(mapping, config.rank, events, sockets, config.rank_timeout)
