"""What the ranks of a tensor-parallel group do together, as operations that stand among the kernels of a program."""

from abc import ABC, abstractmethod
from typing import Generic, NamedTuple

from torch import Tensor

from .interface import Op, Rows


class Partition(NamedTuple):
    """An axis, as it is divided among the ranks. Rank `r` has from `bounds[r]` to `bounds[r + 1]`."""

    bounds: tuple[int, ...]
    rank: int = 0

    @property
    def own(self) -> slice:
        return slice(*self.bounds[self.rank : self.rank + 2])

    @property
    def length(self) -> int:
        """Of this rank's part."""
        return self.bounds[self.rank + 1] - self.bounds[self.rank]

    def times(self, width: int) -> "Partition":
        """From heads to their columns, for instance."""
        return Partition(tuple(bound * width for bound in self.bounds), self.rank)


class Collectives(ABC, Generic[Op]):
    """Every rank must run the same ones in the same order, on the same number of rows."""

    rank: int
    size: int
    description: str

    @abstractmethod
    def all_reduce(self, x: Tensor, out: Tensor, rows: Rows, *, accumulate: bool = False) -> Op:
        """Set `out`, which may be `x`, to the sum of every rank's `x`, or add that to it."""

    @abstractmethod
    def all_gather(self, x: Tensor, out: Tensor, rows: Rows, columns: Partition, *, accumulate: bool = False) -> Op:
        """Set each rank's `columns` of `out` to its `x`, or add that to them."""
