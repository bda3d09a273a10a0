"""compressed-tensors' signed integers, packed or a byte each."""

import torch
from torch import Tensor

from ...metadata.quantization.layouts import WORD
from .bits import unpack
from .source import StoredSource


class Int8(StoredSource):
    def _unsigned(self, values: Tensor) -> Tensor:
        return values.view(torch.uint8) + (1 << self.matrix.bits - 1)

    def codes(self, start: int, stop: int) -> Tensor:
        return self._unsigned(self.parts["codes"][start:stop])

    def zero_points(self, start: int, stop: int) -> Tensor:
        return self._unsigned(self.for_rows(self.parts["zero_points"], start, stop))


class Packed(Int8):
    """What is packed is unsigned already. Zero points are packed along the outputs, if at all."""

    def codes(self, start: int, stop: int) -> Tensor:
        return unpack(self.parts["codes"][start:stop], self.matrix.bits)[:, : self.shape[1]]

    def zero_points(self, start: int, stop: int) -> Tensor:
        stored, bits = self.parts["zero_points"], self.matrix.bits
        if stored.dtype == torch.int8:
            return super().zero_points(start, stop)
        words = stored[start // WORD * bits : -(-stop // WORD) * bits]
        return unpack(words.T, bits).narrow(1, start % WORD, stop - start).T.contiguous()
