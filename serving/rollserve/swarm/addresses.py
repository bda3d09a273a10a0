"""Where a swarm's peers listen, and the key from which the bootstrap peer's address follows."""

import hashlib
import os
import socket
from ipaddress import IPv4Address, IPv6Address, ip_address
from pathlib import Path

from rollserve_engine.storage.cache import cache_directory

from ..errors import LoadFailed

Host = IPv4Address | IPv6Address

PORT = 31337
# On loopback the key is no secret, so that the address is the same everywhere and a model's settings can hold it.
LOOPBACK_SEED = hashlib.sha256(b"rollserve's swarm on loopback").digest()
LOOPBACK_PEER = f"/ip4/127.0.0.1/tcp/{PORT}/p2p/12D3KooWNhEyREBCEUEsQw2cXCAv5545GDejHYYRc4WHTNWtr6gc"
ED25519_HEADER = b"\x08\x01\x12\x40"  # of libp2p's PrivateKey message


def is_loopback(address: str) -> bool:
    return address.startswith(("/ip4/127.", "/ip6/::1/"))


def listen_address(host: Host, port: int) -> str:
    """Checks that the port is free, since libp2p would silently share one that is taken."""
    try:
        with socket.create_server((str(host), port), family=socket.AF_INET6 if host.version == 6 else socket.AF_INET):
            return f"/ip{host.version}/{host}/tcp/{port}"
    except (OSError, OverflowError) as error:
        reason = os.strerror(error.errno) if isinstance(error, OSError) and error.errno else error
        raise LoadFailed(f"cannot listen on port {port} of {host}: {reason}") from error


def parse_host(text: str) -> Host:
    return ip_address("127.0.0.1" if text == "localhost" else text)


def identity_file(host: Host) -> Path:
    """The bootstrap peer's private key. It is kept, so that a swarm that is started again has the same address."""
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

    file = cache_directory("swarm") / ("loopback.key" if host.is_loopback else "bootstrap.key")
    if not file.is_file():
        seed = LOOPBACK_SEED if host.is_loopback else os.urandom(32)
        public = Ed25519PrivateKey.from_private_bytes(seed).public_key().public_bytes_raw()
        file.parent.mkdir(parents=True, exist_ok=True)
        partial = file.with_suffix(f".{os.getpid()}")
        partial.touch(0o600)
        partial.write_bytes(ED25519_HEADER + seed + public)
        partial.replace(file)
    return file
