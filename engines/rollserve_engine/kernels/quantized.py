"""Quantized weights as kernels take them: integer codes in groups, read from their source a few rows at a time."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from ..metadata.quantization.scheme import Scheme


@dataclass(frozen=True)
class QuantizedRows:
    """Some rows of a matrix. The `Scheme` says which parts there are, and what they mean."""

    scheme: Scheme
    codes: Tensor  # uint8 [rows, inputs], one code to a byte
    scales: Tensor  # [rows, blocks], in the scheme's `scale_dtype`
    minimums: Tensor | None = None  # as the scales
    zero_points: Tensor | None = None  # uint8 [rows, groups]
    scale_multipliers: Tensor | None = None  # int8 [rows, groups]
    minimum_multipliers: Tensor | None = None  # int8 [rows, groups]

    def _per_group(self, floats: Tensor, multipliers: Tensor | None) -> Tensor:
        if multipliers is None:
            return floats.float()[..., None]
        repeated = floats.float().repeat_interleave(self.scheme.block // self.scheme.group, 1)
        return (repeated[:, : multipliers.shape[1]] * multipliers)[..., None]

    def dequantize(self) -> Tensor:
        scheme, inputs = self.scheme, self.codes.shape[1]
        codes = torch.nn.functional.pad(self.codes, (0, rest)) if (rest := -inputs % scheme.group) else self.codes
        values = torch.tensor(scheme.table, dtype=torch.float32)[codes.int()] if scheme.table else codes.float()
        values = values.reshape(len(values), -1, scheme.group)
        if self.zero_points is not None:
            values.sub_(self.zero_points[..., None].float())
        elif scheme.zero_point:
            values.sub_(scheme.zero_point)
        values.mul_(self._per_group(self.scales, self.scale_multipliers))
        if self.minimums is not None:
            values.add_(self._per_group(self.minimums, self.minimum_multipliers))
        return values.flatten(1).narrow(1, 0, inputs)


class MatrixSource(ABC):
    """An [outputs, inputs] matrix that is not in memory. Reading some of it leaves nothing resident."""

    shape: tuple[int, int]
    scheme: Scheme | None = None  # None if it is dense
    order: Tensor | None = None  # If there is one, column `i` of what is read multiplies input `order[i]`.

    @abstractmethod
    def read(self, start: int, stop: int) -> QuantizedRows | Tensor:
        """Rows `start` to `stop`: a tensor if the matrix is dense."""

    def dequantize(self, start: int, stop: int) -> Tensor:
        rows = self.read(start, stop)
        values = rows.dequantize() if isinstance(rows, QuantizedRows) else rows.float()
        return values if self.order is None else values[:, self.order.argsort()]
