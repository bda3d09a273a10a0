"""What a load and a runner need to know when other processes hold the rest of the model."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..kernels.interface import Kernels, Linear, Rows
from .checkpoint import drop_pages


class TensorParallelGroup:
    """As it stands, a process that holds the whole model."""

    description = ""

    def shard(self, model: Any) -> None:
        """Leave this process's share of the weights in the model, as `nn.Linear` and `PartialLinear` layers."""

    def largest(self, value: float) -> float:
        """The largest that any of the processes has, so that all decide alike."""
        return value

    def total_before(self, counts: Tensor) -> Tensor:
        """The sum of what the processes before this one have."""
        return torch.zeros_like(counts)


class PartialLinear(nn.Linear):
    """Marks a product over some of the inputs, which all processes must add up before the bias."""

    def __init__(self, add_up: Callable[[Tensor], Tensor], columns: slice) -> None:
        super().__init__(1, 1, device="meta")
        self.add_up, self.columns = add_up, columns


class SummedLinear(Linear[Any]):
    def __init__(self, part: Linear[Any], layer: PartialLinear, bias: Tensor | None) -> None:
        self._part, self._add_up, self._columns, self._bias = part, layer.add_up, layer.columns, bias
        self.inputs, self.outputs = part.inputs, part.outputs

    def __call__(self, x: Tensor) -> Tensor:
        total = self._add_up(self._part(x[..., self._columns]))
        return total if self._bias is None else total.add_(self._bias)

    def multiply(self, x: Tensor, out: Tensor, rows: Rows, *, accumulate: bool = False) -> Callable[[], object]:
        return self.multiply_in_python(x, out, rows, accumulate)

    def lookup(self, ids: Tensor) -> Tensor:
        raise TypeError("no process holds whole rows of a summed layer")


def pack_layer(
    kernels: Kernels[Any], layer: nn.Module, weights: Sequence[Tensor], bias: Tensor | None = None, gated: bool = False
) -> Linear[Any]:
    """Pack the weights of `layer`, or of several like it, and use them up."""
    pack = getattr(layer, "packer", kernels.pack)  # A layer that may be adapted brings its own.
    if not isinstance(layer, PartialLinear):
        return pack(weights, bias, gated=gated, consumed=drop_pages)
    bias = None if bias is None else bias.to(kernels.device, kernels.dtype, copy=True)
    return SummedLinear(pack(weights, consumed=drop_pages), layer, bias)
