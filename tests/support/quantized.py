"""Random quantized matrices, in each kind of scheme."""

import torch

from rollserve_engine.kernels.lazy_tensor import LazyTensor
from rollserve_engine.kernels.quantized import MatrixSource, QuantizedRows
from rollserve_engine.metadata.quantization.scheme import Scheme

TABLE = (-127, -100, -80, -60, -45, -30, -20, -9, 0, 12, 25, 38, 53, 70, 90, 127)
SCHEMES = {
    "q4_0": Scheme(4, 32, zero_point=8),
    "q4_k": Scheme(4, 32, minimums=True, super_block=256),
    "q5_k": Scheme(5, 32, minimums=True, super_block=256),
    "q5_1": Scheme(5, 32, minimums=True),
    "q6_k": Scheme(6, 16, zero_point=32, super_block=256),
    "q8_0": Scheme(8, 32, zero_point=128),
    "awq": Scheme(4, 128, zero_point=None, scale_dtype="bfloat16"),
    "table": Scheme(4, 32, table=TABLE, super_block=256),
    "rows": Scheme(8, 4096, zero_point=None, scale_dtype="float32"),
}


class RandomMatrix(MatrixSource):
    def __init__(self, scheme, outputs, inputs, reordered=False):
        self.scheme, self.shape = scheme, (outputs, inputs)
        self.order = torch.randperm(inputs) if reordered else None
        blocks, groups = ((outputs, -(-inputs // size)) for size in (scheme.block, scheme.group))
        size, dtype = 2 ** -(8 if scheme.table else scheme.bits), getattr(torch, scheme.scale_dtype)
        size /= 32 if scheme.super_block else 1
        self.fields = {
            "codes": torch.randint(1 << scheme.bits, self.shape, dtype=torch.uint8),
            "scales": (torch.randn(blocks) * size).to(dtype),
        }
        if scheme.minimums:
            self.fields["minimums"] = (self.fields["scales"] * -(1 << scheme.bits) * torch.rand(blocks)).to(dtype)
        if scheme.zero_point is None:
            self.fields["zero_points"] = torch.randint(1 << scheme.bits, groups, dtype=torch.uint8)
        for name in ("scale", "minimum")[: 1 + scheme.minimums] if scheme.super_block else ():
            self.fields[f"{name}_multipliers"] = torch.randint(-64, 64, groups, dtype=torch.int8)

    def read(self, start, stop):
        return QuantizedRows(self.scheme, **{name: values[start:stop] for name, values in self.fields.items()})


def random_weight(scheme, outputs, inputs, reordered=False):
    return LazyTensor.of(RandomMatrix(SCHEMES[scheme], outputs, inputs, reordered), torch.float32)
