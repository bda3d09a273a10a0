"""The ranks of one worker, and all that passes between them. It needs neither a launcher nor MPI."""

import os
import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from itertools import islice

import psutil
import torch
from torch import Tensor, distributed

from ...generation.backend import LoadError
from ...generation.sequence import Chunk
from ...protocol.base import Message
from ...protocol.config import EngineConfig, Rendezvous


class RankLost(Exception):
    """A collective failed. All later ones would too, so the whole group must start again."""


@contextmanager
def _collective() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise RankLost(str(error).splitlines()[0]) from error


def interface_of(host: str) -> str:
    """Left alone, gloo and NCCL pick an interface by the machine's name, and may listen on a public one."""
    for name, addresses in psutil.net_if_addrs().items():
        for entry in addresses:
            if entry.address == host or (host.startswith("127.") and entry.address == "127.0.0.1"):
                return name
    raise LoadError(f"no network interface of this machine has the address {host}")


def open_store(config: EngineConfig, announce: Callable[[Message], None]) -> distributed.Store:
    timeout = timedelta(seconds=config.rank_timeout)
    if config.rendezvous:
        return distributed.TCPStore(config.rendezvous.host, config.rendezvous.port, config.ranks, timeout=timeout)
    # Our own socket, since the store's would listen on every interface.
    listener = socket.create_server((config.host, 0))
    port = listener.getsockname()[1]
    store = distributed.TCPStore(
        config.host, port, config.ranks, True, timeout, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    announce(Rendezvous(config.host, port))
    return store


def encode_step(chunks: Sequence[Chunk]) -> list[int]:
    numbers = []
    for chunk in chunks:
        numbers += [chunk.start, chunk.logit_count, chunk.adapter, chunk.dropped_blocks]
        for listed in (chunk.tokens, chunk.blocks, chunk.window_blocks):
            numbers += [len(listed), *listed]
    return numbers


def decode_step(numbers: list[int]) -> list[Chunk]:
    chunks, rest = [], iter(numbers)
    for start in rest:
        logit_count, adapter, dropped = islice(rest, 3)
        tokens, blocks, window = (list(islice(rest, next(rest))) for _ in range(3))
        chunks.append(
            Chunk(0, tokens, start, blocks, logit_count, adapter, window_blocks=window, dropped_blocks=dropped)
        )
    return chunks


class RankGroup:
    def __init__(self, config: EngineConfig, store: distributed.Store, device: torch.device) -> None:
        self.rank, self.size = config.rank, config.ranks
        for library in ("GLOO", "NCCL"):
            os.environ.setdefault(f"{library}_SOCKET_IFNAME", interface_of(config.host))
        if device.type == "cuda":
            torch.cuda.set_device(device)
        # Steps always travel over gloo: a rank that waits in NCCL keeps a core and its GPU busy.
        backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
        timeout = timedelta(seconds=config.rank_timeout)
        distributed.init_process_group(backend, store=store, rank=self.rank, world_size=self.size, timeout=timeout)

    def all_reduce(self, tensor: Tensor) -> Tensor:
        with _collective():
            distributed.all_reduce(tensor)
        return tensor

    def all_reduce_max(self, value: float) -> float:
        tensor = torch.tensor(value, dtype=torch.float64)
        with _collective():
            distributed.all_reduce(tensor, distributed.ReduceOp.MAX)
        return float(tensor)

    def broadcast_step(self, chunks: Sequence[Chunk] = ()) -> list[Chunk]:
        """Rank 0's chunks, on every rank. Every rank must answer, so an empty step shows that all are alive."""
        numbers = encode_step(chunks)
        length = int(self.all_reduce_max(len(numbers)))
        if not length:
            return []
        tensor = torch.tensor(numbers) if numbers else torch.empty(length, dtype=torch.int64)
        with _collective():
            distributed.broadcast(tensor, 0)
        return decode_step(tensor.tolist())
