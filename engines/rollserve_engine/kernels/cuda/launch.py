"""What every launch needs to know of a tensor."""

from math import prod

from torch import Tensor

LANES = 1024  # elements for each program of an elementwise kernel


def lanes_for(width: int) -> int:
    """Triton's blocks are powers of two, and its matrix product takes none under 16."""
    return max(16, 1 << (width - 1).bit_length())


def row_stride(x: Tensor) -> int:
    """The distance between rows, each of which must be contiguous."""
    if x.is_contiguous():  # Torch reports any stride for a single row, and each would be compiled for.
        return prod(x.shape[1:])
    if not x[0].is_contiguous():
        raise ValueError(f"the rows of a tensor of shape {tuple(x.shape)} and strides {x.stride()} have gaps")
    return x.stride(0)
