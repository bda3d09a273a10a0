"""What `rollserve swarm` tells a server."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from ....generation.backend import LoadError

MIN_CACHE_TOKENS = 16384
UPDATE_PERIOD, RECORD_SECONDS = 10, 60  # of its record in the DHT

# Gets the server's peer id, and a function that tells the swarm that it is going offline.
OnReady = Callable[[str, Callable[[], object]], None]


def choose_device(given: str | None, index: int = 0) -> str:
    gpus = torch.cuda.device_count()
    return given or (f"cuda:{index % gpus}" if gpus else "cpu")


@dataclass(frozen=True)
class ServerArguments:
    path: str
    prefix: str
    peers: list[str]
    listen: str
    start: int
    end: int
    index: int  # among the servers of this command
    device: str | None
    dtype: str
    int8: bool
    threads: int
    cache_tokens: int | None
    reference: str  # a folder. If it holds none, Petals' own blocks are run.
    first_block: int  # of the reference
    kernel_cache: dict[str, Any] | None

    @property
    def blocks(self) -> range:
        return range(self.start, self.end)

    @property
    def chosen_device(self) -> str:
        return choose_device(self.device, self.index)

    def cache_for(self, context: int) -> int:
        return self.cache_tokens or max(MIN_CACHE_TOKENS, context)

    def cannot_join(self, error: Exception) -> LoadError:
        return LoadError(f"cannot join the swarm at {', '.join(self.peers)}: {error}")
