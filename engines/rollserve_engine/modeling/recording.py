"""Notes what a decoder takes from its weights, so that it can be built again without them."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..kernels.collectives import Collectives
from ..kernels.interface import Kernels, Linear
from ..kernels.lazy_tensor import LazyTensor
from ..metadata.description import Description
from ..metadata.roles import Role
from .packing import NamedMatrix, Packer


class PackedModel(NamedTuple):
    description: Description
    weights: dict[str, Tensor]  # Of those that were packed, it has only the shapes.
    linears: list[Linear[Any]]  # in the order in which they were packed


class Recorder(Packer, Mapping[str, Tensor]):
    """Stands between a decoder and both its packer and its weights."""

    def __init__(self, packer: Packer, weights: Mapping[str, Tensor]) -> None:
        super().__init__(packer.kernels, packer.collectives)
        self._packer, self._weights = packer, weights
        self._read: set[str] = set()
        self._shapes: dict[str, Tensor] = {}
        self._linears: list[Linear[Any]] = []

    def __getitem__(self, name: str) -> Tensor:
        weight = self._weights[name]
        self._read.add(name)
        return weight

    def __iter__(self) -> Iterator[str]:
        return iter(self._weights)

    def __len__(self) -> int:
        return len(self._weights)

    def pack(
        self, parts: Sequence[NamedMatrix], role: Role, bias: Tensor | None = None, *, gated: bool = False
    ) -> Linear[Any]:
        for names, *_ in parts:
            self._shapes |= dict.fromkeys(names, torch.empty(self._weights[names[0]].shape, device="meta"))
        self._linears.append(self._packer.pack(parts, role, bias, gated=gated))
        return self._linears[-1]

    def keep_logit_rows(self) -> None:
        self._packer.keep_logit_rows()

    def finish(self, description: Description) -> PackedModel:
        """It lets go of the weights."""
        weights, self._weights = {name: self._weights[name] for name in self._read - self._shapes.keys()}, {}
        copies = {
            name: (weight.dequantized() if isinstance(weight, LazyTensor) else weight).clone()
            for name, weight in weights.items()
        }
        return PackedModel(description, copies | self._shapes, self._linears)


class Replayer(Packer):
    def __init__(
        self, kernels: Kernels[Any], collectives: Collectives[Any] | None, linears: Sequence[Linear[Any]]
    ) -> None:
        super().__init__(kernels, collectives)
        self._linears = iter(linears)

    def pack(
        self, parts: Sequence[NamedMatrix], role: Role, bias: Tensor | None = None, *, gated: bool = False
    ) -> Linear[Any]:
        return next(self._linears)
