"""What the loader and the runners need of tensor parallelism, where each rank holds a shard of the weights."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..kernels.interface import Kernels, Linear, Rows
from ..metadata.roles import Role
from ..weights.mapping import drop_pages


class TensorParallelGroup:
    """The default is a group of one rank, which holds the whole model."""

    description = ""

    def shard(self, model: Any) -> None:
        """Leave this rank's shard of the weights in the model, as `nn.Linear` and `RowParallelShard` layers."""

    def all_reduce_max(self, value: float) -> float:
        """The maximum over the ranks, so that all decide alike."""
        return value

    def exclusive_scan(self, counts: Tensor) -> Tensor:
        """The sum over the ranks before this one."""
        return torch.zeros_like(counts)


class RowParallelShard(nn.Linear):
    """Marks a shard of a layer's input columns. The ranks' products are summed before the bias is added."""

    def __init__(self, all_reduce: Callable[[Tensor], Tensor], columns: slice) -> None:
        super().__init__(1, 1, device="meta")
        self.all_reduce, self.columns = all_reduce, columns


class RowParallelLinear(Linear[Any]):
    def __init__(self, part: Linear[Any], layer: RowParallelShard, bias: Tensor | None) -> None:
        self._part, self._all_reduce, self._columns, self._bias = part, layer.all_reduce, layer.columns, bias
        self.inputs, self.outputs = part.inputs, part.outputs

    def __call__(self, x: Tensor) -> Tensor:
        total = self._all_reduce(self._part(x[..., self._columns]))
        return total if self._bias is None else total.add_(self._bias)

    def multiply(self, x: Tensor, out: Tensor, rows: Rows, *, accumulate: bool = False) -> Callable[[], object]:
        return self.multiply_in_python(x, out, rows, accumulate)

    def lookup(self, ids: Tensor) -> Tensor:
        raise TypeError("no rank holds whole rows of a row-parallel layer")


def pack_layer(
    kernels: Kernels[Any],
    layer: nn.Module,
    weights: Sequence[Tensor],
    bias: Tensor | None = None,
    gated: bool = False,
    *,
    role: Role,
) -> Linear[Any]:
    """Pack the weights of `layer`, or of several that share its input, and free the originals."""
    pack = getattr(layer, "packer", kernels.pack)  # LoRA sets its own: see `LoraLayers`.
    if not isinstance(layer, RowParallelShard):
        return pack(weights, bias, gated=gated, role=role, consumed=drop_pages)
    bias = None if bias is None else bias.to(kernels.device, kernels.dtype, copy=True)
    return RowParallelLinear(pack(weights, role=role, consumed=drop_pages), layer, bias)
