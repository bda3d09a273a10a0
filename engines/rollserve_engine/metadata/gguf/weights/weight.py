"""One weight of a transformers checkpoint, as rows of stored tensors, with what the converter did to them."""

import math
from dataclasses import dataclass

from ..header import StoredTensor

EXPERT = "{expert}"
# The converter has reordered rows or columns. To undo that, view them in this shape and swap the two middle axes.
Swap = tuple[int, int, int, int]


@dataclass(frozen=True)
class Part:
    """The same rows of each matrix in a stored tensor. A vector counts as a matrix of one column."""

    tensor: StoredTensor
    layout: tuple[int, int, int]  # the tensor's matrices, and the rows and columns of each
    rows: range
    swap: Swap | None = None

    def __post_init__(self) -> None:
        assert math.prod(self.layout) == self.tensor.weights


@dataclass(frozen=True)
class Weight:
    """If its name has `EXPERT`, a checkpoint has each matrix of the stack by itself."""

    parts: tuple[Part, ...]  # In each matrix they follow one another,
    interleaved: bool = False  # or take turns row by row.
    column_swap: Swap | None = None
    stacked: bool = False
    transposed: bool = False
    # The rest is for the small weights, which are read whole and as floats.
    small_shape: tuple[int, ...] | None = None
    added: int = 0  # by the converter, to every value
    negated_exp: bool = False  # The converter has stored `-exp(value)`.
