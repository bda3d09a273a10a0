"""Weights that are stored as floats of 8 or 4 bits."""

import torch
from torch import Tensor
from torch.nn import functional

from .bits import unpack
from .source import StoredSource


def _as_floats(scales: Tensor) -> Tensor:
    """In the MX formats a scale is a byte that holds only an exponent."""
    return (scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales).float()


class Float8(StoredSource):
    """No scheme holds these codes, so it reads as a dense matrix, which is then widened."""

    def codes(self, start: int, stop: int) -> Tensor:
        return self.parts["codes"][start:stop].view(torch.int8)

    def read(self, start: int, stop: int) -> Tensor:
        # torch converts one value at a time. Moving the bits into a float16 is several times quicker.
        bits, scales = self.in_order(self.codes(start, stop)).to(torch.int16), _as_floats(self.scales(start, stop))
        if self.parts["codes"].dtype == torch.float8_e5m2:
            bits.bitwise_left_shift_(8)
        else:
            bits.bitwise_left_shift_(7).bitwise_and_(~0x4000)
            scales = scales * 2**8  # the difference between the two exponents' biases
        self.release(start, stop)
        group, inputs = self.scheme.group, self.shape[1]
        values = (functional.pad(bits, (0, rest)) if (rest := -inputs % group) else bits).view(torch.float16).float()
        return values.view(stop - start, -1, group).mul_(scales[..., None]).flatten(1)[:, :inputs]


class Float4(StoredSource):
    """MXFP4 and NVFP4. Their values are whole numbers when doubled, so the table is exact."""

    def codes(self, start: int, stop: int) -> Tensor:
        return unpack(self.parts["codes"].view(self.shape[0], -1)[start:stop], 4)

    def scales(self, start: int, stop: int) -> Tensor:
        halved = _as_floats(self.parts["scales"].view(self.shape[0], -1)[start:stop]) / 2
        divisor = self.parts.get("scale_divisor")
        return halved.bfloat16() if divisor is None else halved / divisor.float().view(())
