"""Holds weights in 8-bit groups, if their own format has no kernel."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from ..kernels.quantized import MatrixSource, QuantizedRows
from ..metadata.quantization.scheme import WIDENED

LARGEST_CODE = 127


class WidenedMatrix(MatrixSource):
    scheme = WIDENED

    def __init__(self, shape: tuple[int, int], dequantize: Callable[[int, int], Tensor]) -> None:
        """`dequantize(start, stop)` gives those rows as floats."""
        self.shape, self._dequantize = shape, dequantize

    def read(self, start: int, stop: int) -> QuantizedRows:
        inputs = self.shape[1]
        groups = functional.pad(self._dequantize(start, stop).float(), (0, -inputs % WIDENED.group))
        groups = groups.unflatten(1, (-1, WIDENED.group))
        scales = (groups.abs().amax(2) / LARGEST_CODE).bfloat16()
        codes = (groups / scales[..., None]).nan_to_num_(0).round_().clamp_(-LARGEST_CODE, LARGEST_CODE)
        return QuantizedRows(WIDENED, codes.add_(LARGEST_CODE + 1).to(torch.uint8).flatten(1)[:, :inputs], scales)
