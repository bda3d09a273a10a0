"""The kernels of one GPU: cuBLAS for the products over dense matrices, and Triton for nearly everything else."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ...metadata.roles import Role
from ..formats import split_by_format
from ..interface import CacheShape, Consumed, Linear, Routing, Rows, StateShape, no_op
from ..reference import TorchKernels, TorchOp, joined
from . import rowwise
from .cache import TritonCache
from .experts import TritonRouter
from .linear import CardLinear
from .matrix import Format, Matrix
from .rowwise import ELEMENTS, lanes_for, row_stride
from .states import TritonStateCache


class TritonKernels(TorchKernels):
    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        self.description = f"Triton kernels on {device}"
        self._anchor = self.buffer(1, 1)
        self._routers: list[TritonRouter] = []

    @property
    def waits_for_device(self) -> bool:
        return any(router.waits for router in self._routers)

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
    ) -> Linear[TorchOp]:
        matrices = []
        for like, parts in split_by_format(weights):
            if like:
                matrices.append(Matrix.of_codes(like, parts, self.device))
            else:
                dense = joined(parts, self.device, self.dtype, consumed)
                matrices.append(Matrix(Format(), len(dense), dense.shape[1], {"low": dense}))
        if bias is not None:
            for matrix, own in zip(matrices, bias.split([matrix.outputs for matrix in matrices]), strict=True):
                matrix.fields["bias"] = own.to(self.device, self.dtype, copy=True)
        return CardLinear(matrices, gated, self.dtype)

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

    def router(self, routing: Routing, max_rows: int) -> TritonRouter:
        self._routers.append(TritonRouter(routing, self.device))
        return self._routers[-1]

    def state_cache(self, shapes: Sequence[StateShape], slots: int) -> TritonStateCache:
        return TritonStateCache(shapes, slots, self.device)

    def cache(self, shapes: Sequence[CacheShape], blocks: int) -> TritonCache:
        return TritonCache(shapes, blocks, self.device, self.cache_dtype)

    def program(self, ops: Sequence[TorchOp]) -> Callable[[], None]:
        def run() -> None:
            with torch.cuda.device_of(self._anchor):  # Triton launches on the current device, whatever its tensors'.
                for op in ops:
                    op()

        return run
