"""LoRA's addition to a product, where each row may have another adapter: the interface, and its torch reference."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, Generic, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from .interface import Op, Rows, in_order
from .reference import TorchOp


class Factors(NamedTuple):
    """They add `x @ down @ up` to one matrix's product. The adapter's scale is in `up`."""

    down: Tensor  # lora_A: [inputs, rank]
    up: Tensor  # lora_B: [rank, outputs]


class StackedMatrix(NamedTuple):
    """One of the matrices that a product stacks."""

    target: int  # its index among all the model's matrices that LoRA may target
    first: int  # its first column among the product's outputs
    outputs: int


class LowRank(ABC, Generic[Op]):
    """Its operations serve whichever rows were last chosen, so one recorded program serves every step."""

    @abstractmethod
    def hold(self, factors: Mapping[int, Factors], sites: int) -> Any:
        """One adapter's factors, by site, in the form that `choose` takes. Any thread may call it."""

    @abstractmethod
    def choose(self, groups: Sequence[tuple[Any, Sequence[int]]]) -> None:
        """Each adapter of the next step, with its rows."""

    @abstractmethod
    def add(self, x: Tensor, out: Tensor, parts: Sequence[StackedMatrix]) -> Op: ...

    @abstractmethod
    def gate(self, x: Tensor, out: Tensor, rows: Rows) -> Op:
        """Set `out` to `silu(first) * second` of the halves of `x`. A fused gate would come before the addition."""

    @abstractmethod
    def chain(self, ops: Sequence[Op]) -> Op: ...


class TorchLowRank(LowRank[TorchOp]):
    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self._device, self._dtype = device, dtype
        self._groups: list[tuple[dict[int, Factors], Tensor]] = []

    def hold(self, factors: Mapping[int, Factors], sites: int) -> dict[int, Factors]:
        return {
            target: Factors(*(half.to(self._device, self._dtype) for half in pair)) for target, pair in factors.items()
        }

    def choose(self, groups: Sequence[tuple[Any, Sequence[int]]]) -> None:
        self._groups = [(held, torch.tensor(rows, device=self._device)) for held, rows in groups]

    def add(self, x: Tensor, out: Tensor, parts: Sequence[StackedMatrix]) -> TorchOp:
        def run() -> None:
            for held, rows in self._groups:
                for part in parts:
                    if pair := held.get(part.target):
                        out.narrow(1, part.first, part.outputs).index_add_(0, rows, x[rows] @ pair.down @ pair.up)

        return run

    def gate(self, x: Tensor, out: Tensor, rows: Rows) -> TorchOp:
        first, second = x.chunk(2, dim=1)
        return lambda: out[: rows.value].copy_(functional.silu(first[: rows.value]) * second[: rows.value])

    def chain(self, ops: Sequence[TorchOp]) -> TorchOp:
        return in_order(ops)
