"""What the runners have in common."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...generation.sequence import Chunk
from ...kernels.interface import CacheShape, Kernels, PagedCache, Span


class Batch(NamedTuple):
    """A step's chunks, laid end to end."""

    token_ids: Tensor
    positions: Tensor
    logit_rows: Tensor
    spans: list[Span]


def flatten(chunks: Sequence[Chunk], device: torch.device) -> Batch:
    token_ids: list[int] = []
    positions: list[int] = []
    logit_rows: list[int] = []
    for chunk in chunks:
        token_ids += chunk.tokens
        positions += range(chunk.start, chunk.start + len(chunk.tokens))
        logit_rows += range(len(token_ids) - chunk.logit_count, len(token_ids))
    columns = torch.tensor(token_ids + positions + logit_rows, device=device)
    ids, places, rows = columns.split([len(token_ids), len(positions), len(logit_rows)])
    return Batch(ids, places, rows, [Span(chunk.start, len(chunk.tokens), chunk.blocks) for chunk in chunks])


class Runner(ABC):
    name: str
    kernels: Kernels[Any]
    cache_shapes: list[CacheShape]
    length_cap: int | None = None  # beyond which this runner would differ from the stock forward

    @abstractmethod
    def attach(self, cache: PagedCache[Any]) -> None:
        """Use this cache from now on."""

    @abstractmethod
    def forward(self, batch: Batch) -> Tensor:
        """Logits for `batch.logit_rows`."""
