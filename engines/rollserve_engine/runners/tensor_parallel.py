"""What the loader and the runners need of tensor parallelism, where each rank holds a shard of the weights."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..kernels.collectives import Collectives
from ..kernels.interface import Linear, Rows
from ..metadata.roles import Role
from ..modeling.packing import NamedMatrix, Packer


class TensorParallelGroup:
    """The default is a group of one rank, which holds the whole model."""

    description = ""
    rank, size = 0, 1
    collectives: Collectives[Any] | None = None  # if there are several ranks

    def check_can_shard(self, model: Any) -> None:
        """Raises LoadError if `shard` would not work."""

    def shard(self, model: Any) -> dict[str, slice]:
        """For the flat runner: leave this rank's shard of the weights in the model.

        Returns the row-parallel matrices by name, each with the columns that it takes of its layer's input.
        """
        return {}

    def all_reduce_max(self, value: float) -> float:
        """The maximum over the ranks, so that all decide alike."""
        return value

    def all_agree(self, value: bool) -> bool:
        return not self.all_reduce_max(not value)

    def exclusive_scan(self, counts: Tensor) -> Tensor:
        """The sum over the ranks before this one."""
        return torch.zeros_like(counts)


class RowParallelLinear(Linear[Any]):
    """Some of a layer's input columns. The ranks' products are summed before the bias is added."""

    def __init__(self, part: Linear[Any], columns: slice, bias: Tensor | None, packer: Packer) -> None:
        assert packer.collectives
        self._part, self._columns, self._bias = part, columns, bias
        self._kernels, self._collectives = packer.kernels, packer.collectives
        self.inputs, self.outputs = part.inputs, part.outputs

    def __call__(self, x: Tensor) -> Tensor:
        total = self._part(x[..., self._columns])
        if len(rows := total.view(-1, self.outputs)):
            self._kernels.program([self._collectives.all_reduce(rows, rows, Rows(len(rows)))])()
        return total if self._bias is None else total.add_(self._bias)

    def multiply(self, x: Tensor, out: Tensor, rows: Rows, *, accumulate: bool = False) -> Callable[[], object]:
        return self.multiply_in_python(x, out, rows, accumulate)

    def lookup(self, ids: Tensor) -> Tensor:
        raise TypeError("no rank holds whole rows of a row-parallel layer")


class RowParallelPacker(Packer):
    def __init__(self, inner: Packer, columns: Mapping[str, slice]) -> None:
        super().__init__(inner.kernels, inner.collectives)
        self._inner, self._columns = inner, columns

    def pack(
        self, parts: Sequence[NamedMatrix], role: Role, bias: Tensor | None = None, *, gated: bool = False
    ) -> Linear[Any]:
        if (columns := self._columns.get(parts[0].names[0])) is None:
            return self._inner.pack(parts, role, bias, gated=gated)
        bias = None if bias is None else bias.to(self.kernels.device, self.kernels.dtype, copy=True)
        return RowParallelLinear(self._inner.pack(parts, role), columns, bias, self)

    def keep_logit_rows(self) -> None:
        self._inner.keep_logit_rows()
