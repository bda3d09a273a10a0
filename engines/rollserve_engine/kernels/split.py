"""The torch kernels over several devices, for a model that fits none and that cannot be sharded.

Each device holds a run of layers: their weights and their cache. The small tensors between products stay on the first
device, so a runner sees only that one. The devices take turns; this adds memory, not speed.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..metadata.roles import Role
from .interface import AttentionConfig, CacheShape, Consumed, PagedCache, Span, no_op
from .reference import TorchCache, TorchKernels, TorchLinear, TorchOp, joined


class OtherDeviceLinear(TorchLinear):
    def __call__(self, x: Tensor) -> Tensor:
        return super().__call__(x.to(self.weight.device)).to(x.device)

    def lookup(self, ids: Tensor) -> Tensor:
        return super().lookup(ids.to(self.weight.device)).to(ids.device)


class SplitCache(PagedCache[TorchOp]):
    def __init__(
        self, shapes: Sequence[CacheShape], blocks: int, devices: Sequence[torch.device], dtype: torch.dtype
    ) -> None:
        self._layers_each = -(-len(shapes) // len(devices))
        runs = [shapes[first : first + self._layers_each] for first in range(0, len(shapes), self._layers_each)]
        self.parts = [TorchCache(run, blocks, device, dtype) for run, device in zip(runs, devices, strict=False)]

    def begin_step(self, spans: Sequence[Span]) -> None:
        for part in self.parts:
            part.begin_step(spans)

    def tensors(self, block: int) -> list[Tensor]:
        return [tensor for part in self.parts for tensor in part.tensors(block)]

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, out: Tensor, rule: AttentionConfig) -> list[TorchOp]:
        part = self.parts[layer // self._layers_each]

        def run() -> None:
            rows = len(part.slots)
            inputs = [tensor[:rows].to(part.device) for tensor in (q, k, v)]
            result = torch.empty_like(out[:rows], device=part.device)
            (attend,) = part.attend(layer % self._layers_each, inputs[0], inputs[1], inputs[2], result, rule)
            attend()
            out[:rows].copy_(result)

        return [run]


class SplitKernels(TorchKernels):
    def __init__(self, devices: Sequence[torch.device], dtype: torch.dtype, total_weights: int) -> None:
        super().__init__(devices[0], dtype)
        self.description = f"torch kernels split over {', '.join(map(str, devices))}"
        self._devices, self._total_weights, self._packed = devices, total_weights, 0

    @property
    def devices(self) -> Sequence[torch.device]:
        return self._devices

    def pack(
        self,
        weights: Sequence[Tensor],
        bias: Tensor | None = None,
        *,
        gated: bool = False,
        role: Role = Role.OTHER,
        consumed: Consumed = no_op,
    ) -> TorchLinear:
        """Runners pack in the order of the layers."""
        device = self._devices[min(self._packed * len(self._devices) // self._total_weights, len(self._devices) - 1)]
        self._packed += sum(weight.numel() for weight in weights)
        bias = None if bias is None else bias.to(device, self.dtype)
        return OtherDeviceLinear(joined(weights, device, self.dtype, consumed), bias, gated)

    def cache(self, shapes: Sequence[CacheShape], blocks: int) -> PagedCache[TorchOp]:
        return SplitCache(shapes, blocks, self._devices, self.cache_dtype)
