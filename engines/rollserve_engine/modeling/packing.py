"""Packs matrices that are known by name, so that LoRA and tensor parallelism can each find their own."""

import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ..kernels.collectives import Collectives
from ..kernels.interface import Kernels, Linear
from ..kernels.lazy_tensor import is_quantized
from ..metadata.roles import Role
from ..weights.mapping import drop_pages
from ..weights.views import take_columns, take_rows

log = logging.getLogger(__name__)


class NamedMatrix(NamedTuple):
    names: Sequence[str]  # in a transformers model's state dict. A tied matrix has several.
    weight: Tensor  # [outputs, inputs]
    # This rank's shard, if that is not all of it
    rows: Sequence[slice] = ()
    columns: slice | None = None

    @property
    def outputs(self) -> int:
        return sum(some.stop - some.start for some in self.rows) or len(self.weight)


class Packer:
    def __init__(self, kernels: Kernels[Any], collectives: Collectives[Any] | None = None) -> None:
        """With `collectives`, the model is divided among their ranks."""
        self.kernels, self.collectives = kernels, collectives
        self.rank, self.ranks = (collectives.rank, collectives.size) if collectives else (0, 1)
        self._has_dequantized = False

    def pack(
        self, parts: Sequence[NamedMatrix], role: Role, bias: Tensor | None = None, *, gated: bool = False
    ) -> Linear[Any]:
        """One product for matrices that share their input. The originals are freed."""
        linear = self.kernels.pack(list(map(self._shard, parts)), bias, gated=gated, role=role, consumed=drop_pages)
        for part in parts:  # The kernels cannot free a transposed weight, or some columns of one, row by row.
            drop_pages(part.weight if part.weight.is_contiguous() else part.weight.T)
        return linear

    def _shard(self, part: NamedMatrix) -> Tensor:
        shard = take_rows(part.weight, part.rows) if part.rows else part.weight
        shard = take_columns(shard, part.columns) if part.columns else shard
        if is_quantized(part.weight) and not is_quantized(shard) and not self._has_dequantized:
            self._has_dequantized = True
            log.warning("%s and its like are dequantized, since the ranks cannot divide their groups", part.names[0])
        return shard

    def keep_logit_rows(self) -> None:
        """For the rest of this step, the products get only the rows whose logits are wanted."""
