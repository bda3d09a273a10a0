"""Rank 0 runs the engine and broadcasts each step; every rank runs the forward on its shard."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from torch import distributed

from ...generation.backend import Report, Result
from ...generation.sequence import Chunk
from ...protocol.config import EngineConfig
from ...protocol.control import LoadProgress
from ...runners.base import flatten, open_device
from ..huggingface.backend import HuggingFaceBackend
from .adapters import RankAdapters
from .autotp import AutoTensorParallel
from .group import RankGroup, RankLost

log = logging.getLogger(__name__)


@contextmanager
def _fatal() -> Iterator[None]:
    """After an error on one rank the others are out of step. The front end restarts them all and resumes the jobs."""
    try:
        yield
    except RankLost as error:
        log.error("Lost another rank: %s", error)
        os._exit(1)
    except Exception:
        log.exception("The forward pass failed")
        os._exit(1)


class DeepSpeedBackend(HuggingFaceBackend):
    def __init__(self, config: EngineConfig, report: Report, store: distributed.Store) -> None:
        device = open_device(config.device)
        report(LoadProgress("waiting for the other ranks"))
        self._group = RankGroup(config, store, device)
        report(LoadProgress("importing DeepSpeed"))
        super().__init__(config, report, AutoTensorParallel(self._group, device))
        if self.adapters and self._group.size > 1:
            self.adapters = RankAdapters(self.adapters, self._group.rank, self._group.size)

    def _step(self, chunks: Sequence[Chunk]) -> list[Result]:
        with _fatal():
            self._group.broadcast_step(chunks)
            return self._compute(chunks)

    def keep_alive(self) -> None:
        with _fatal():
            self._group.broadcast_step()

    def follow(self) -> None:
        with _fatal():
            if chunks := self._group.broadcast_step():
                self.runner.forward(flatten(chunks, self.runner.kernels.device))
