"""The kernels of one GPU: cuBLAS for the matrix products, and Triton for everything between them."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from ...metadata.roles import Role
from ..interface import CacheShape, Consumed, Rows, no_op
from ..reference import TorchKernels, TorchLinear, TorchOp
from . import rowwise
from .cache import TritonCache
from .rowwise import ELEMENTS, lanes_for, row_stride


class DirectLinear(TorchLinear):
    """Writes straight into the buffer that it is given."""

    def multiply(self, x: Tensor, out: Tensor, rows: Rows, *, accumulate: bool = False) -> TorchOp:
        weight, bias, transposed, out_row = self.weight, self.bias, self.weight.T, row_stride(out)

        def gate() -> None:
            product = functional.linear(x[: rows.value], weight, bias)
            rowwise.gate[rows.value, -(-self.outputs // ELEMENTS)](product, out, out_row, self.outputs, ELEMENTS)

        def add() -> None:
            total = out[: rows.value].addmm_(x[: rows.value], transposed)
            if bias is not None:
                total.add_(bias)

        if self.gated:
            return self.multiply_in_python(x, out, rows, accumulate) if accumulate else gate
        if accumulate:
            return add
        if bias is None:
            return lambda: torch.mm(x[: rows.value], transposed, out=out[: rows.value])
        return lambda: torch.addmm(bias, x[: rows.value], transposed, out=out[: rows.value])


class TritonKernels(TorchKernels):
    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        self.description = f"Triton kernels on {device}"
        self._anchor = self.buffer(1, 1)

    def check_launch(self) -> None:
        """Raise if Triton cannot build and launch a kernel here, as when there is no C compiler."""
        x = self.buffer(1, 16)[:, None]
        self.program([self.rms_norm(x, x[0, 0], 1.0, x, Rows(1))])()

    def pack(
        self,
        weights: Sequence[Tensor],
        bias: Tensor | None = None,
        *,
        gated: bool = False,
        role: Role = Role.OTHER,
        consumed: Consumed = no_op,
    ) -> TorchLinear:
        linear = super().pack(weights, bias, gated=gated, consumed=consumed)
        return DirectLinear(linear.weight, linear.bias, gated)

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float, out: Tensor, rows: Rows) -> TorchOp:
        weight = weight.to(self.device, self.dtype, copy=True)
        groups, width = x.shape[1:]
        lanes = lanes_for(width)
        shape, warps = (row_stride(x), row_stride(out), width, lanes), min(max(lanes // 512, 1), 16)
        return lambda: rowwise.rms_norm[rows.value, groups](x, weight, out, float(epsilon), *shape, num_warps=warps)

    def rotate(self, x: Tensor, cos: Tensor, sin: Tensor, rows: Rows) -> TorchOp:
        (heads, width), half = x.shape[1:], cos.shape[1]
        shape = (row_stride(x), heads, width, half, ELEMENTS)
        return lambda: rowwise.rotate[rows.value, -(-heads * half // ELEMENTS)](x, cos, sin, *shape)

    def cache(self, shapes: Sequence[CacheShape], blocks: int) -> TritonCache:
        return TritonCache(shapes, blocks, self.device, self.cache_dtype)

    def program(self, ops: Sequence[TorchOp]) -> Callable[[], None]:
        def run() -> None:
            with torch.cuda.device_of(self._anchor):  # Triton launches on the current device, whatever its tensors'.
                for op in ops:
                    op()

        return run
