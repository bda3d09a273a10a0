"""Matrices that share their input but not their format, as one product. A Q4_K_M file mixes formats so."""

from collections.abc import Sequence
from functools import reduce
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn import functional

from ...interface import Linear, Rows
from .. import rowwise
from ..jit.compiler import Grid, NativeOp, kernel
from ..jit.target import Target
from ..memory import shared_scratch


class StackedLinear(Linear[NativeOp]):
    def __init__(self, parts: Sequence[Linear[NativeOp]], gated: bool, target: Target) -> None:
        self._parts, self._gated, self._target = parts, gated, target
        self._sizes = [part.outputs for part in parts]
        self.inputs, self.outputs = parts[0].inputs, sum(self._sizes) // (2 if gated else 1)

    def multiply(self, x: Tensor, out: Tensor, rows: Rows, *, accumulate: bool = False) -> NativeOp:
        if self._gated and accumulate:
            raise ValueError("a gated product of mixed formats cannot accumulate")
        sums = shared_scratch(StackedLinear, len(x), 2 * self.outputs) if self._gated else out
        columns = sums.split(self._sizes, dim=1)
        ops = [
            part.multiply(x, own, rows, accumulate=accumulate) for part, own in zip(self._parts, columns, strict=True)
        ]
        if self._gated:
            strides = {"x_stride": sums.stride(0), "out_stride": out.stride(0)}
            ops.append(kernel(rowwise.gate, self._target, self.outputs).bind(Grid(rows, 1), x=sums, out=out, **strides))
        return reduce(NativeOp.then, ops)

    def __call__(self, x: Tensor) -> Tensor:
        out = torch.cat([part(x) for part in self._parts], dim=-1)
        return functional.silu(out[..., : self.outputs]) * out[..., self.outputs :] if self._gated else out

    def lookup(self, ids: Tensor) -> Tensor:
        out = torch.empty(*ids.shape, self.inputs)
        for part, first in zip(self._parts, accumulate(self._sizes, initial=0), strict=False):
            own = (ids >= first) & (ids < first + part.outputs)
            out[own] = part.lookup(ids[own] - first)
        return out
