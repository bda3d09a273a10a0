"""Has every rank read an adapter before rank 0 uses it. That talk has a group of its own, so the steps go on."""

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
    def __init__(self, own: Adapters, rank: int, ranks: int) -> None:
        self.held = own.held
        self._own, self._rank, self._ranks = own, rank, ranks
        self._alive: WeakSet[Any] = WeakSet()  # on rank 0; the others drop the rest when they next read
        self._group = distributed.new_group(backend="gloo", timeout=NEVER)
        if rank:
            threading.Thread(target=self._follow, name="adapters", daemon=True).start()

    def read(self, adapter: LoraRequest) -> Any:
        held = self._own.read(adapter)
        self._share(0, AdapterTable([other.id for other in self._alive], [], [adapter]))
        for rank, answer in [(rank, self._share(rank)) for rank in range(1, self._ranks)]:
            if isinstance(answer, StartupFailed):
                raise LoadError(f"on rank {rank}, {answer.message}")
        self._alive.add(held)
        return held

    def _follow(self) -> NoReturn:
        try:
            while isinstance(table := self._share(0), AdapterTable):
                answer = self._obey(table)
                for rank in range(1, self._ranks):
                    self._share(rank, answer)
        except RuntimeError as error:
            log.error("Lost another rank: %s", str(error).splitlines()[0])
        os._exit(1)

    def _obey(self, table: AdapterTable) -> Message:
        for id in self.held.keys() - table.registered:
            del self.held[id]
        (adapter,) = table.preloaded
        try:
            self.held[adapter.id] = self._own.read(adapter)
        except Exception as error:
            return StartupFailed(str(error))
        return adapter

    def _share(self, sender: int, message: Message | None = None) -> Message:
        """The sender's message, on every rank."""
        frame = encode([message]) if message and sender == self._rank else b""
        length = torch.tensor(len(frame))
        distributed.broadcast(length, sender, self._group)
        data = torch.tensor(list(frame or bytes(int(length))), dtype=torch.uint8)
        distributed.broadcast(data, sender, self._group)
        return next(FrameReader().feed(bytes(data.tolist())))
