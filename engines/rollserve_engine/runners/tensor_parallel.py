"""What the loader and the runners need of tensor parallelism, where each rank holds a shard of the weights."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..kernels.interface import Linear, Rows
from ..metadata.roles import Role
from ..modeling.packing import NamedMatrix, Packer


class RowParallelShard(NamedTuple):
    """Some of a layer's input columns. The ranks' products are summed before the bias is added."""

    all_reduce: Callable[[Tensor], Tensor]
    columns: slice  # of the input that the layer is given


class TensorParallelGroup:
    """The default is a group of one rank, which holds the whole model."""

    description = ""
    shards = False

    def shard(self, model: Any) -> dict[str, RowParallelShard]:
        """Leave this rank's shard of the weights in the model. Returns the row-parallel ones by their names."""
        return {}

    def all_reduce_max(self, value: float) -> float:
        """The maximum over the ranks, so that all decide alike."""
        return value

    def exclusive_scan(self, counts: Tensor) -> Tensor:
        """The sum over the ranks before this one."""
        return torch.zeros_like(counts)


class RowParallelLinear(Linear[Any]):
    def __init__(self, part: Linear[Any], shard: RowParallelShard, bias: Tensor | None) -> None:
        self._part, self._all_reduce, self._columns, self._bias = part, shard.all_reduce, shard.columns, bias
        self.inputs, self.outputs = part.inputs, part.outputs

    def __call__(self, x: Tensor) -> Tensor:
        total = self._all_reduce(self._part(x[..., self._columns]))
        return total if self._bias is None else total.add_(self._bias)

    def multiply(self, x: Tensor, out: Tensor, rows: Rows, *, accumulate: bool = False) -> Callable[[], object]:
        return self.multiply_in_python(x, out, rows, accumulate)

    def lookup(self, ids: Tensor) -> Tensor:
        raise TypeError("no rank holds whole rows of a row-parallel layer")


class RowParallelPacker(Packer):
    def __init__(self, inner: Packer, shards: Mapping[str, RowParallelShard]) -> None:
        super().__init__(inner.kernels)
        self._inner, self._shards = inner, shards

    def pack(
        self, parts: Sequence[NamedMatrix], role: Role, bias: Tensor | None = None, *, gated: bool = False
    ) -> Linear[Any]:
        if (shard := self._shards.get(parts[0].names[0])) is None:
            return self._inner.pack(parts, role, bias, gated=gated)
        bias = None if bias is None else bias.to(self.kernels.device, self.kernels.dtype, copy=True)
        return RowParallelLinear(self._inner.pack(parts, role), shard, bias)

    def keep_logit_rows(self) -> None:
        self._inner.keep_logit_rows()
