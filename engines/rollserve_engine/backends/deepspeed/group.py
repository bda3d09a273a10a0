"""The ranks of one worker: how they meet, and what passes between them. It needs neither a launcher nor MPI."""

import logging
import os
import socket
import sys
from collections.abc import Callable, Sequence
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psutil
import torch
from torch import Tensor, distributed

from ...generation.backend import LoadError
from ...generation.sequence import Chunk
from ...protocol.base import Message
from ...protocol.config import EngineConfig, Rendezvous
from ...runners.tensor_parallel import TensorParallelGroup
from . import pinning
from .steps import decode_step, encode_step
from .torch_collectives import RankLost, TorchCollectives, all_reduce

if TYPE_CHECKING:
    from ...kernels.cpu.shared_memory import SharedMemoryCollectives

log = logging.getLogger(__name__)

BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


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


class RankGroup(TensorParallelGroup):
    def __init__(self, config: EngineConfig, store: distributed.Store, device: torch.device) -> None:
        self.rank, self.size, self._device = config.rank, config.ranks, device
        for library in ("GLOO", "NCCL"):
            os.environ.setdefault(f"{library}_SOCKET_IFNAME", interface_of(config.host))
        if device.type == "cuda":
            torch.cuda.set_device(device)
        # Steps never travel over NCCL: a rank that waits there keeps a core and its GPU busy.
        backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
        timeout = timedelta(seconds=config.rank_timeout)
        distributed.init_process_group(backend, store=store, rank=self.rank, world_size=self.size, timeout=timeout)
        self.max_threads: int | None = None
        self._shared: SharedMemoryCollectives | None = None
        if device.type == "cpu" and self.size > 1 and self.all_agree(sys.platform == "linux"):
            from .shared_region import share_memory

            self._pin(store)
            self._shared = share_memory(config, store, self.all_agree)
        self._link = self._shared or TorchCollectives(device)
        self.collectives = self._link if self.size > 1 else None
        self.description = f"DeepSpeed on {self.size} rank(s), "
        if self.collectives:
            log.info("The ranks exchange their sums through %s", self.collectives.description)

    def _pin(self, store: distributed.Store) -> None:
        """The ranks that may use the same cores of the same machine divide them."""
        allowed = sorted(os.sched_getaffinity(0))
        own = f"{BOOT_ID.read_text() if BOOT_ID.exists() else socket.gethostname()} {allowed}"
        store.set(f"cores {self.rank}", own)
        neighbours = [rank for rank in range(self.size) if store.get(f"cores {rank}").decode() == own]
        if not 1 < len(neighbours) <= len(cores := pinning.find_cores(allowed)):
            return
        shares = dict(zip(neighbours, pinning.divide_cores(cores, len(neighbours)), strict=True))
        try:
            pinning.pin(cpus := pinning.cpus_of(shares[self.rank]))
        except OSError as error:
            log.warning("The ranks are not pinned to cores: %s", error)
            return
        self.max_threads = len(cpus)
        places = (f"rank {rank} to {pinning.describe_cores(share)}" for rank, share in shares.items())
        log.info("Pinned %s", ", ".join(places))

    def all_reduce_max(self, value: float) -> float:
        return float(all_reduce(torch.tensor(value, dtype=torch.float64), distributed.ReduceOp.MAX))

    def exclusive_scan(self, counts: Tensor) -> Tensor:
        by_rank = counts.new_zeros(self.size, *counts.shape)
        by_rank[self.rank] = counts
        return all_reduce(by_rank)[: self.rank].sum(0)

    def check_can_shard(self, model: Any) -> None:
        from . import autotp

        autotp.check_can_shard(model, self.size)

    def shard(self, model: Any) -> dict[str, slice]:
        from . import autotp

        return autotp.shard(model, self._device)

    def check_ranks(self) -> None:
        """A program that has lost a rank still runs to its end, and its results are wrong."""
        if self._shared and (failure := self._shared.failure):
            raise RankLost(failure)

    def broadcast_step(self, chunks: Sequence[Chunk] = ()) -> list[Chunk]:
        """Rank 0's chunks, on the other ranks. All must answer, so an empty step shows that all are alive."""
        numbers = self._link.broadcast(encode_step(chunks))
        self.check_ranks()
        return decode_step(numbers) if self.rank else []
