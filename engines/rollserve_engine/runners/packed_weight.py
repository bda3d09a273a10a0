"""Puts packed weights inside an unmodified transformers model."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..generation.backend import Report
from ..kernels.interface import Kernels, Linear
from ..kernels.lazy_tensor import identity
from ..modeling.packing import NamedMatrix, Packer
from ..protocol.control import PACKING, LoadProgress
from .matrices import Matrix, find_matrices

MATMULS = (torch.matmul, Tensor.matmul, Tensor.__matmul__)


class PackedWeight:
    """Replaces a weight matrix. Its module runs unchanged, and `__torch_function__` sends products to our kernels."""

    def __init__(self, linear: Linear[Any], kernels: Kernels[Any], transposed: bool) -> None:
        self.linear, self.transposed, self._kernels = linear, transposed, kernels
        self.dtype, self.device = kernels.dtype, kernels.device
        self.shape = torch.Size((linear.inputs, linear.outputs) if transposed else (linear.outputs, linear.inputs))

    @property
    def T(self) -> "PackedWeight":
        return PackedWeight(self.linear, self._kernels, not self.transposed)

    def __matmul__(self, x: Tensor) -> Tensor:
        return self.unpack() @ x if self.transposed or x.dim() < 2 else self.linear(x.mT).mT

    def __getitem__(self, index: Any) -> Tensor:
        return self.unpack()[index]

    def unpack(self) -> Tensor:
        """For a use that is not a product: slow, but right."""
        weight = self.linear.lookup(torch.arange(self.linear.outputs, device=self.device))
        return weight.T if self.transposed else weight

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.unpack(), name)

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        match args:
            case (x, PackedWeight(transposed=False) as weight, *rest) if function is functional.linear:
                bias = rest[0] if rest else kwargs.get("bias")
                return weight.linear(x) if bias is None else weight.linear(x).add_(bias)
            case (ids, PackedWeight(transposed=False) as weight, *_) if function is functional.embedding:
                return weight.linear.lookup(ids)
            case (bias, x, PackedWeight(transposed=True) as weight) if function is torch.addmm and not kwargs:
                return weight.linear(x).add_(bias)
            case (x, PackedWeight(transposed=True) as weight) if function in MATMULS:
                return weight.linear(x)
        return function(*(arg.unpack() if isinstance(arg, PackedWeight) else arg for arg in args), **kwargs)


class PackedStack(list[PackedWeight]):
    """Replaces a stack of experts' matrices."""

    @property
    def shape(self) -> torch.Size:
        return torch.Size((len(self), *self[0].shape))

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if function is not torch.bmm or kwargs:
            return NotImplemented
        return torch.stack([x @ weight for x, weight in zip(*args, strict=True)])


def pack_in_place(model: nn.Module, packer: Packer, report: Report) -> None:
    def pack(uses: list[Matrix], weight: Tensor) -> PackedWeight:
        first = uses[0]
        matrix = NamedMatrix([use.name for use in uses], weight.T if first.transposed else weight)
        return PackedWeight(packer.pack([matrix], first.role), packer.kernels, first.transposed)

    tied: dict[Hashable, list[Matrix]] = {}
    for matrix in find_matrices(model):
        tied.setdefault(identity(matrix.weight), []).append(matrix)
    for index, uses in enumerate(tied.values()):
        report(LoadProgress(PACKING, index, len(tied), "matrices"))
        weight = uses[0].weight
        packed = pack(uses, weight) if weight.dim() == 2 else PackedStack(pack(uses, one) for one in weight)
        for use in uses:
            delattr(use.module, use.attribute)
            vars(use.module)[use.attribute] = packed
    _move_unpacked(model, packer.kernels)


def _move_unpacked(model: nn.Module, kernels: Kernels[Any]) -> None:
    """Bring norms, biases and tables to the kernels' device and precision, and off the checkpoint's mapping."""
    for weight in model.parameters():
        weight.data = weight.data.to(kernels.device, kernels.dtype if weight.is_floating_point() else None, copy=True)
    for table in model.buffers():
        # A float32 buffer, such as RoPE's frequencies, keeps its precision.
        sixteen_bit = table.is_floating_point() and table.itemsize == 2
        table.data = table.data.to(kernels.device, kernels.dtype if sixteen_bit else None, copy=True)
