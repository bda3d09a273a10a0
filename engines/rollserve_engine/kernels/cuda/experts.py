"""A mixture of experts that the host never waits for: one launch multiplies for all the experts."""

from collections.abc import Sequence
from functools import partial

from torch import Tensor

from ..interface import Linear
from ..reference import TorchOp, TorchRouter
from .linear import stack
from .matrix import Matrix


class TritonRouter(TorchRouter):
    waits = False  # as `TorchRouter` does, since its experts differ in format or in the order of their inputs

    def multiply(self, experts: Sequence[Linear[TorchOp]], x: Tensor, out: Tensor) -> TorchOp:
        if not (stacked := stack(experts)):
            self.waits = True
            return super().multiply(experts, x, out)

        def run() -> None:
            rows = self.sorted_rows.value
            product = partial(Matrix.multiply_experts, offsets=self._offsets, step_rows=rows // self._routing.top_k)
            stacked.compute(product, x[:rows], out[:rows])

        return run
