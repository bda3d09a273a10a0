"""Rank 0 runs the engine and broadcasts each step; every rank runs the forward on its shard."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Self

from torch import distributed

from ...generation.backend import Report, Result
from ...generation.sequence import Chunk
from ...protocol.config import EngineConfig
from ...protocol.control import LoadProgress
from ...runners.base import flatten, open_device
from ..huggingface.backend import HuggingFaceBackend
from .adapters import RankAdapters
from .group import RankGroup
from .torch_collectives import RankLost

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
    @classmethod
    def join(cls, config: EngineConfig, report: Report, store: distributed.Store) -> Self:
        device = open_device(config.device)
        report(LoadProgress("waiting for the other ranks"))
        return cls(config, report, RankGroup(config, store, device))

    def __init__(self, config: EngineConfig, report: Report, group: RankGroup) -> None:
        self._group = group
        if (threads := self._fit(config.threads)) < config.threads:
            log.info("Rank 0 takes %d thread(s) and not %d, since it is pinned to so few CPUs", threads, config.threads)
        super().__init__(replace(config, threads=threads), report, self._group)
        if self.adapters and self._group.size > 1:
            self.adapters = RankAdapters(self.adapters, self._group.rank, self._group.size)

    def _fit(self, threads: int) -> int:
        return min(threads, self._group.max_threads or threads)

    def set_threads(self, threads: int) -> None:
        super().set_threads(self._fit(threads))

    def _step(self, chunks: Sequence[Chunk]) -> list[Result]:
        refused = {chunk.id: reason for chunk in chunks if (reason := self.runner.why_refused(chunk))}
        accepted = [chunk for chunk in chunks if chunk.id not in refused]
        with _fatal():
            self._group.broadcast_step(accepted)
            results = iter(self._compute(accepted) if accepted else ())
            self._group.check_ranks()
        return [Result(chunk.id, error=refused[chunk.id]) if chunk.id in refused else next(results) for chunk in chunks]

    def keep_alive(self) -> None:
        with _fatal():
            self._group.broadcast_step()

    def follow(self) -> None:
        with _fatal():
            if chunks := self._group.broadcast_step():
                self.runner.forward(flatten(chunks, self.runner.kernels.device))
