"""GPTQ's packing: codes as [words of inputs, outputs], and zero points as [groups, words of outputs]."""

from torch import Tensor

from ...metadata.quantization.layouts import WORD
from .bits import unpack
from .source import StoredSource


class Gptq(StoredSource):
    has_whole_rows = False

    def codes(self, start: int, stop: int) -> Tensor:
        return unpack(self.parts["codes"][:, start:stop].T, self.matrix.bits)[:, : self.shape[1]]

    def scales(self, start: int, stop: int) -> Tensor:
        return self.parts["scales"][:, start:stop].T.contiguous()

    def zero_points(self, start: int, stop: int) -> Tensor:
        bits, less_one = self.matrix.bits, self.quantization.zero_points_less_one
        words = self.parts["zero_points"][:, start // WORD * bits : -(-stop // WORD) * bits]
        if less_one and WORD % bits == 0:  # GPTQModel subtracts from whole words, so a 0 borrows from its neighbour.
            points = unpack(words + sum(1 << at for at in range(0, WORD, bits)), bits)
        else:
            points = unpack(words, bits).add_(int(less_one)).bitwise_and_((1 << bits) - 1)
        return points.narrow(1, start % WORD, stop - start).T.contiguous()

    def constant_zero_point(self) -> int | None:
        """Some exports name the wrong one of the two formats. If they are symmetric, that shows."""
        found, middle = super().constant_zero_point(), 1 << self.matrix.bits - 1
        return middle if self.quantization.symmetric and found in (middle - 1, middle + 1) else found
