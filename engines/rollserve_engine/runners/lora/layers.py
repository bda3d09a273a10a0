"""Wraps each `Linear` that a runner packs, so that it adds each row's adapter. The runner is unchanged."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...kernels.interface import Kernels, Linear, Rows
from ...kernels.low_rank import Factors, LowRank, StackedMatrix, TorchLowRank
from ...kernels.reference import TorchKernels
from ...metadata.lora import HIGHEST_RANK
from ...metadata.roles import Role
from ...modeling.packing import NamedMatrix, Packer
from ...weights.views import take_rows
from .targets import TargetModule

WHOLE: Sequence[slice] = [slice(None)]


class Shard(NamedTuple):
    """What this rank has of a target."""

    inputs: Sequence[slice]
    outputs: Sequence[slice]


@dataclass(eq=False)
class LoadedAdapter:
    id: int
    products: Any  # as `LowRank.hold` gives them
    targets: frozenset[int]
    embedding: Factors | None


class LoraMapping:
    """Which rows of a step have which adapter."""

    def __init__(self, kernels: Kernels[Any], max_rows: int) -> None:
        self.low_rank: LowRank[Any]
        if isinstance(kernels, TorchKernels):
            self.low_rank = TorchLowRank(kernels.device, kernels.dtype)
        else:
            from ...kernels.cpu.matmul.low_rank import CpuLowRank

            self.low_rank = CpuLowRank(max_rows, HIGHEST_RANK)
        self.groups: dict[LoadedAdapter, list[int]] = {}
        self.runs: Sequence[tuple[LoadedAdapter | None, int]] = ()
        self._rows = 0

    def choose(self, runs: Sequence[tuple[LoadedAdapter | None, int]]) -> None:
        """`runs` gives the adapter and the number of rows of each chunk, in order."""
        self.runs, self.groups, self._rows = runs, {}, 0
        for adapter, count in runs:
            if adapter and count:
                self.groups.setdefault(adapter, []).extend(range(self._rows, self._rows + count))
            self._rows += count
        self.low_rank.choose([(adapter.products, rows) for adapter, rows in self.groups.items()])

    def as_rows(self, x: Tensor) -> Tensor:
        if x.shape[:-1].numel() != self._rows:
            raise ValueError(f"an adapted layer got {x.shape[:-1].numel()} rows in a step of {self._rows}")
        return x.reshape(self._rows, -1)


class LoraLinear(Linear[Any]):
    """`base` is packed without its gate, since the adapters' products must be added before the activation."""

    def __init__(
        self, base: Linear[Any], layers: "LoraLayers", parts: list[StackedMatrix], gated: bool, embeds: bool
    ) -> None:
        self._base, self._layers, self._parts, self._gated, self._embeds = base, layers, parts, gated, embeds
        self._targets = {part.target for part in parts}
        self._mapping = layers.logit_rows if layers.head in self._targets else layers.token_rows
        self.inputs, self.outputs = base.inputs, base.outputs // (2 if gated else 1)

    def multiply(self, x: Tensor, out: Tensor, rows: Rows, *, accumulate: bool = False) -> Any:
        if self._gated and accumulate:
            return self.multiply_in_python(x, out, rows, accumulate)
        low_rank = self._mapping.low_rank
        sums = self._layers.scratch(len(x), self._base.outputs) if self._gated else out
        ops = [self._base.multiply(x, sums, rows, accumulate=accumulate), low_rank.add(x, sums, self._parts)]
        return low_rank.chain([*ops, low_rank.gate(sums, out, rows)] if self._gated else ops)

    def __call__(self, x: Tensor) -> Tensor:
        out, mapping = self._base(x), self._mapping
        if any(not self._targets.isdisjoint(adapter.targets) for adapter in mapping.groups):
            rows = mapping.as_rows(x).to(out.dtype).contiguous()
            self._layers.kernels.program([mapping.low_rank.add(rows, out.view(len(rows), -1), self._parts)])()
        return torch.nn.functional.silu(out[..., : self.outputs]) * out[..., self.outputs :] if self._gated else out

    def lookup(self, ids: Tensor) -> Tensor:
        out, mapping = self._base.lookup(ids), self._layers.token_rows
        for adapter, rows in mapping.groups.items() if self._embeds else ():
            if pair := adapter.embedding:
                out = out.contiguous()
                mapping.as_rows(out)[rows] += pair.down[ids.flatten()[rows]] @ pair.up
        return out


class LoraLayers(Packer):
    def __init__(self, targets: Mapping[str, TargetModule], packer: Packer, max_rows: int) -> None:
        super().__init__(kernels := packer.kernels, packer.collectives)
        self._targets = targets
        self.shards: dict[str, Shard] = {}  # of the matrices that are divided among ranks
        self.token_rows, self.logit_rows = LoraMapping(kernels, max_rows), LoraMapping(kernels, max_rows)
        self.head = next((target.number for target in targets.values() if target.is_head), None)
        self.scratch = cache(kernels.buffer)  # Layers run one at a time, so they share it.

    def pack(
        self, parts: Sequence[NamedMatrix], role: Role, bias: Tensor | None = None, *, gated: bool = False
    ) -> Linear[Any]:
        stacked, first, embeds = [], 0, False
        for part in parts:
            for name in (name.removesuffix(".weight") for name in part.names):
                if (target := self._targets.get(name)) is None:
                    continue
                if part.rows or part.columns:
                    rows, columns = part.rows or WHOLE, [part.columns] if part.columns else WHOLE
                    self.shards[name] = Shard(rows, columns) if target.is_embedding else Shard(columns, rows)
                if target.is_embedding:
                    embeds = True
                else:
                    stacked.append(StackedMatrix(target.number, first, part.outputs))
            first += part.outputs
        if not (stacked or embeds):
            return super().pack(parts, role, bias, gated=gated)
        return LoraLinear(super().pack(parts, role, bias), self, stacked, gated, embeds)

    def keep_logit_rows(self) -> None:
        self.token_rows.choose(self.logit_rows.runs)

    def hold(self, id: int, factors: Mapping[str, Factors]) -> LoadedAdapter:
        products, embedding = {}, None
        for name, pair in factors.items():
            if shard := self.shards.get(name):
                pair = Factors(take_rows(pair.down, shard.inputs), take_rows(pair.up.T, shard.outputs).T)
            if self._targets[name].is_embedding:
                embedding = Factors(*(half.to(self.kernels.device, self.kernels.dtype).contiguous() for half in pair))
            else:
                products[self._targets[name].number] = pair
        held = self.token_rows.low_rank.hold(products, len(self._targets))
        return LoadedAdapter(id, held, frozenset(products), embedding)
