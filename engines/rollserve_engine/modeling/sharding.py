"""Which rank has which part of a layer. It depends only on the shapes, so every rank and every load finds the same."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..generation.backend import LoadError
from ..kernels.collectives import Partition
from ..kernels.interface import Linear, Rows
from .packing import NamedMatrix, Packer

# A cut at a multiple of one of these falls between the groups of quantized weights, for groups up to that size.
ALIGNMENTS = (256, 128, 64, 32, 16)
IMBALANCE = 1.04  # The slowest rank sets the pace, so that is all that a coarser cut may cost.


class Sharded(NamedTuple):
    """This rank's columns of an activation."""

    x: Tensor
    columns: Partition


def _bounds(count: int, ranks: int, unit: int = 1) -> tuple[int, ...]:
    """The last ranks get the most, since rank 0 also schedules and samples."""
    return (*(count * rank // ranks // unit * unit for rank in range(ranks)), count)


def divide(count: int, packer: Packer, what: str) -> Partition:
    if count < packer.ranks:
        raise LoadError(f"{count} {what} cannot be divided among {packer.ranks} ranks")
    return Partition(_bounds(count, packer.ranks), packer.rank)


def divide_aligned(count: int, packer: Packer) -> Partition:
    """For the channels of an MLP, and for a vocabulary."""
    ranks = packer.ranks
    for unit in ALIGNMENTS:
        bounds = _bounds(count, ranks, unit)
        sizes = [stop - start for start, stop in pairwise(bounds)]
        if min(sizes) and (max(sizes) <= IMBALANCE * count / ranks or unit == ALIGNMENTS[-1]):
            return Partition(bounds, packer.rank)
    return divide(count, packer, "channels")


def divide_heads(heads: int, kv_heads: int, packer: Packer) -> tuple[Partition, slice]:
    """The query heads, and this rank's key-value heads. If those are too few, several ranks hold each."""
    group = heads // kv_heads
    if kv_heads >= packer.ranks:
        own = divide(kv_heads, packer, "heads")
        return own.times(group), own.own
    divide(heads, packer, "attention heads")
    holders = [stop - start for start, stop in pairwise(_bounds(packer.ranks, kv_heads))]
    starts = [head * group + start for head, ranks in enumerate(holders) for start in _bounds(group, ranks)[:-1]]
    head = starts[packer.rank] // group
    return Partition((*starts, heads), packer.rank), slice(head, head + 1)


def side_by_side(*sections: tuple[int, slice]) -> list[slice]:
    """The rows of a matrix that has these sections in turn, each given by its length and this rank's part of it."""
    rows, first = [], 0
    for length, own in sections:
        rows.append(slice(first + own.start, first + own.stop))
        first += length
    return rows


def section(partition: Partition) -> tuple[int, slice]:
    return partition.bounds[-1], partition.own


def with_rows(matrices: Sequence[NamedMatrix], rows: Sequence[slice]) -> list[NamedMatrix]:
    """`rows` count through all the matrices."""
    cut, first = [], 0
    for matrix in matrices:
        end = first + len(matrix.weight)
        overlaps = [(max(own.start, first) - first, min(own.stop, end) - first) for own in rows]
        cut.append(matrix._replace(rows=[slice(start, stop) for start, stop in overlaps if start < stop]))
        first = end
    return cut


class VocabularyShard(Linear[Any]):
    """A head or an embedding, of which each rank has some tokens' rows."""

    def __init__(self, part: Linear[Any], tokens: Partition, packer: Packer) -> None:
        assert packer.collectives
        self._part, self._tokens, self._kernels, self._collectives = part, tokens, packer.kernels, packer.collectives
        self.inputs, self.outputs = part.inputs, tokens.bounds[-1]

    def __call__(self, x: Tensor) -> Tensor:
        own = self._part(x)
        logits = own.new_empty(len(x), self.outputs)
        if len(x):
            self._kernels.program([self._collectives.all_gather(own, logits, Rows(len(x)), self._tokens)])()
        return logits

    def multiply(self, x: Tensor, out: Tensor, rows: Rows, *, accumulate: bool = False) -> Callable[[], object]:
        return self.multiply_in_python(x, out, rows, accumulate)

    def lookup(self, ids: Tensor) -> Tensor:
        """Zeros for another rank's tokens, so the ranks' results are to be summed."""
        shifted = ids - self._tokens.own.start
        own = shifted.clamp(0, self._tokens.length - 1)
        return torch.where((own == shifted)[..., None], self._part.lookup(own), 0)
