"""A linear layer on the card. It writes straight into the buffer that it is given."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate as running_sums
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..interface import Linear, Rows
from ..reference import TorchOp
from . import rowwise
from .matrix import Matrix
from .rowwise import ELEMENTS, row_stride

Product = Callable[[Matrix, Tensor, Tensor], None]


class CardLinear(Linear[TorchOp]):
    def __init__(self, parts: Sequence[Matrix], gated: bool, dtype: torch.dtype) -> None:
        """`parts` has one matrix for each run of outputs that share a format."""
        self.parts, self.gated, self.dtype = parts, gated, dtype
        *self._firsts, self._width = running_sums((part.outputs for part in parts), initial=0)
        self.inputs, self.outputs = parts[0].inputs, self._width // (2 if gated else 1)

    def compute(self, product: Product, x: Tensor, out: Tensor) -> None:
        if not len(x):
            return
        sums = x.new_empty((len(x), self._width)) if self.gated else out
        for part, first in zip(self.parts, self._firsts, strict=True):
            product(part, x, sums if len(self.parts) == 1 else sums.narrow(1, first, part.outputs))
        if self.gated:
            rowwise.gate[len(x), -(-self.outputs // ELEMENTS)](sums, out, row_stride(out), self.outputs, ELEMENTS)

    def multiply(self, x: Tensor, out: Tensor, rows: Rows, *, accumulate: bool = False) -> TorchOp:
        if self.gated and accumulate:
            return self.multiply_in_python(x, out, rows, accumulate)
        product = partial(Matrix.multiply, accumulate=accumulate)
        return lambda: self.compute(product, x[: rows.value], out[: rows.value])

    def __call__(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, self.inputs).to(self.dtype).contiguous()
        out = rows.new_empty((len(rows), self.outputs))
        with torch.cuda.device_of(out):
            self.compute(partial(Matrix.multiply, accumulate=False), rows, out)
        return out.view(*x.shape[:-1], self.outputs)

    def lookup(self, ids: Tensor) -> Tensor:
        if len(self.parts) == 1 and not self.parts[0].format.bits:
            return functional.embedding(ids, self.parts[0].fields["low"])
        out = ids.new_empty((ids.numel(), self.inputs), dtype=self.dtype)
        with torch.cuda.device_of(out):
            for part, first in zip(self.parts, self._firsts, strict=True):
                part.lookup(ids.flatten().contiguous(), first, out)
        return out.view(*ids.shape, self.inputs)


def stack(experts: Sequence[Linear[Any]]) -> CardLinear | None:
    """All the experts as one layer, if they are alike."""
    alike = [expert for expert in experts if isinstance(expert, CardLinear)]
    if len(alike) < len(experts) or len({len(expert.parts) for expert in alike}) > 1:
        return None
    by_part = list(zip(*(expert.parts for expert in alike), strict=True))
    if not all(matrix.stacks_with(matrices[0]) for matrices in by_part for matrix in matrices):
        return None
    return CardLinear(list(map(Matrix.stack, by_part)), alike[0].gated, alike[0].dtype)
