"""Packs matrices that are known by name, so that LoRA and tensor parallelism can each find their own."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ..kernels.interface import Kernels, Linear
from ..metadata.roles import Role
from ..weights.mapping import drop_pages


class NamedMatrix(NamedTuple):
    names: Sequence[str]  # in a transformers model's state dict. A tied matrix has several.
    weight: Tensor  # [outputs, inputs]


class Packer:
    def __init__(self, kernels: Kernels[Any]) -> None:
        self.kernels = kernels

    def pack(
        self, parts: Sequence[NamedMatrix], role: Role, bias: Tensor | None = None, *, gated: bool = False
    ) -> Linear[Any]:
        """One product for matrices that share their input. The originals are freed."""
        weights = [part.weight for part in parts]
        linear = self.kernels.pack(weights, bias, gated=gated, role=role, consumed=drop_pages)
        for weight in weights:  # The kernels cannot free a transposed weight row by row.
            drop_pages(weight if weight.is_contiguous() else weight.T)
        return linear

    def keep_logit_rows(self) -> None:
        """For the rest of this step, the products get only the rows whose logits are wanted."""
