"""Unpacks small integers that lie end to end, lowest bits first."""

import math

import torch
from torch import Tensor
from torch.nn import functional

INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}  # by their bytes


def unpack(packed: Tensor, bits: int) -> Tensor:
    """A new uint8 tensor, with a byte for each value along the last axis."""
    data = packed.clone(memory_format=torch.contiguous_format).flatten().view(torch.uint8).view(*packed.shape[:-1], -1)
    if bits == 8:
        return data
    # A few values fill a whole number of bytes. Those go into an integer that has a byte for each value.
    count = 8 // math.gcd(8, bits)
    if (size := count * bits // 8) == 1:
        spread = data.to(INTEGERS[count])
    else:
        chunks = functional.pad(data, (0, -data.shape[-1] % size)).unflatten(-1, (-1, size))
        spread = functional.pad(chunks, (0, count - size)).flatten(-2).view(INTEGERS[count])
    while (count := count // 2) >= 1:  # The upper half of each run of values moves up to its own bytes.
        mask = sum((1 << count * bits) - 1 << at for at in range(0, 8 * spread.itemsize, 16 * count))
        upper = (spread >> count * bits).bitwise_and_(mask).bitwise_left_shift_(8 * count)
        spread.bitwise_and_(mask).bitwise_or_(upper)
    return spread.view(torch.uint8)
