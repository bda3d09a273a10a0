"""Has every rank read an adapter before rank 0 uses it. A process group of its own lets steps go on meanwhile."""

import logging
import os
import threading
from datetime import timedelta
from typing import Any, NoReturn
from weakref import WeakSet

import torch
from torch import distributed

from ...generation.backend import Adapters, LoadError
from ...protocol.base import Message
from ...protocol.control import AdapterTable, StartupFailed
from ...protocol.frames import FrameReader, encode
from ...protocol.sampling_params import LoraRequest

log = logging.getLogger(__name__)

NEVER = timedelta(days=3650)  # The other ranks wait here for as long as no adapter is wanted.


class RankAdapters:
    def __init__(self, local: Adapters, rank: int, ranks: int) -> None:
        self.held = local.held
        self._local, self._rank, self._ranks = local, rank, ranks
        self._alive: WeakSet[Any] = WeakSet()  # on rank 0; at each read, the other ranks drop what is not in it
        self._group = distributed.new_group(backend="gloo", timeout=NEVER)
        if rank:
            threading.Thread(target=self._follow, name="adapters", daemon=True).start()

    def read(self, adapter: LoraRequest) -> Any:
        held = self._local.read(adapter)
        self._broadcast(0, AdapterTable([other.id for other in self._alive], [], [adapter]))
        for rank, reply in [(rank, self._broadcast(rank)) for rank in range(1, self._ranks)]:
            if isinstance(reply, StartupFailed):
                raise LoadError(f"on rank {rank}, {reply.message}")
        self._alive.add(held)
        return held

    def _follow(self) -> NoReturn:
        try:
            while isinstance(table := self._broadcast(0), AdapterTable):
                reply = self._apply(table)
                for rank in range(1, self._ranks):
                    self._broadcast(rank, reply)
        except RuntimeError as error:
            log.error("Lost another rank: %s", str(error).splitlines()[0])
        os._exit(1)

    def _apply(self, table: AdapterTable) -> Message:
        for id in self.held.keys() - table.registered:
            del self.held[id]
        (adapter,) = table.preloaded
        try:
            self.held[adapter.id] = self._local.read(adapter)
        except Exception as error:
            return StartupFailed(str(error))
        return adapter

    def _broadcast(self, sender: int, message: Message | None = None) -> Message:
        """The sender's message, on every rank."""
        frame = encode([message]) if message and sender == self._rank else b""
        length = torch.tensor(len(frame))
        distributed.broadcast(length, sender, self._group)
        data = torch.tensor(list(frame or bytes(int(length))), dtype=torch.uint8)
        distributed.broadcast(data, sender, self._group)
        return next(FrameReader().feed(bytes(data.tolist())))
