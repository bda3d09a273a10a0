"""`option.quantize=int4`: rounds a dense matrix as it is read."""

from typing import cast

import torch
from torch.nn import functional

from ..kernels.cpu.jit.compiler import Grid, kernel
from ..kernels.cpu.jit.target import host_target
from ..kernels.cpu.jit.threads import ThreadTeam
from ..kernels.cpu.matmul.groups.rounding import round_weights
from ..kernels.interface import Rows
from ..kernels.lazy_tensor import LazyTensor
from ..kernels.quantized import MatrixSource, QuantizedRows
from ..metadata.quantization.scheme import Scheme

BLOCKS_PER_TASK = 64


class RoundedMatrix(MatrixSource):
    scheme: Scheme

    def __init__(self, dense: LazyTensor, scheme: Scheme, threads: int) -> None:
        self.shape, self.scheme = (dense.shape[0], dense.shape[1]), scheme
        self._dense, self._team, self._padding = dense, ThreadTeam(threads), -dense.shape[1] % scheme.block

    def read(self, start: int, stop: int) -> QuantizedRows:
        scheme, x = self.scheme, cast(LazyTensor, self._dense[start:stop]).dequantized(torch.float32)
        x = (functional.pad(x, (0, self._padding)) if self._padding else x).contiguous()
        rows, inputs = x.shape
        fields = {"codes": torch.empty(rows, inputs, dtype=torch.uint8)}
        for name in ("scale", "minimum") if scheme.minimums else ("scale",):
            fields[f"{name}s"] = torch.empty(rows, inputs // scheme.block, dtype=torch.bfloat16)
            fields[f"{name}_multipliers"] = torch.empty(rows, inputs // scheme.group, dtype=torch.int8)
        grid = Grid(Rows(x.numel() // scheme.block), BLOCKS_PER_TASK)
        rounding = kernel(round_weights, host_target(), scheme)
        self._team.program([rounding.bind(grid, x=x, **fields)])()
        groups = -(-self.shape[1] // scheme.group)
        kept = {"codes": self.shape[1], "scale_multipliers": groups, "minimum_multipliers": groups}
        return QuantizedRows(scheme, **{name: values[:, : kept.get(name)] for name, values in fields.items()})
