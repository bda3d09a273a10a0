"""A mixture of experts, in place of an MLP or beside one.

Each rank has some channels of every expert, so the ranks have equal work whichever experts a step chooses.
"""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from ...kernels.interface import Gate, Linear, Routing
from ...metadata.description import Activation, Layer
from ...metadata.roles import Role
from ..packing import NamedMatrix
from ..program import Scope
from ..sharding import divide_aligned
from .mlp import Mlp, apply_gate, up_rows


@dataclass(frozen=True)
class Mixture:
    """The names of its modules. The defaults are Qwen3-MoE's."""

    name: str = "mlp"
    router: str = "gate"
    # transformers holds the experts in two stacks. Most files hold each by itself, with these names.
    stored_name: str = "mlp"
    stored_expert: Mlp = field(default_factory=Mlp)
    transposed: bool = False  # The stacks are [experts, inputs, outputs].

    def add_to(self, out: Tensor, scope: Scope, layer: Layer, x: Tensor) -> None:
        scope /= self.name if f"{self.name}.{self.router}.weight" in scope else self.stored_name
        self.mix(scope / "experts", layer, router_logits(scope, self.router, x), x, out, accumulate=True)
        if layer.experts and layer.experts.shared:
            _add_shared_expert(scope, layer, x)

    def mix(
        self,
        scope: Scope,
        layer: Layer,
        logits: Tensor,
        x: Tensor,
        out: Tensor,
        *,
        accumulate: bool,
        scales: Tensor | None = None,
    ) -> None:
        assert layer.experts
        program, top_k, count = scope.program, layer.experts.top_k, logits.shape[1]
        router = program.kernels.router(Routing(count, top_k, layer.experts.normalized, scales), program.max_rows)
        ups, downs = zip(*(self._pack(scope, layer, index) for index in range(count)), strict=True)

        inner = program.buffer("experts' intermediate", downs[0].inputs, copies=top_k)
        sorted_rows = program.buffer("sorted by expert", x.shape[1], copies=top_k)
        program.ops.append(router.route(logits, x, sorted_rows, program.rows))
        if layer.activation is Activation.GATED_SILU:
            program.ops.append(router.multiply(ups, sorted_rows, inner))
        else:
            both = program.buffer("experts' gate and up", ups[0].outputs, copies=top_k)
            program.ops.append(router.multiply(ups, sorted_rows, both))
            program.ops.append(apply_gate(program.kernels, layer, both, inner, router.sorted_rows))
        program.ops.append(router.multiply(downs, inner, sorted_rows))
        program.sum_over_ranks(
            lambda into, adds: router.combine(sorted_rows, into, program.rows, accumulate=adds),
            out,
            accumulate=accumulate,
        )

    def _pack(self, scope: Scope, layer: Layer, index: int) -> tuple[Linear[Any], Linear[Any]]:
        program, gated, stacked = scope.program, layer.activation is Activation.GATED_SILU, "gate_up_proj" in scope
        own = scope / index / self.stored_expert.down
        down, down_bias = self._from_stack(scope, "down_proj", index) if stacked else (own.matrix, own.bias)
        channels = divide_aligned(down.weight.shape[1], program.packer)
        if stacked:
            matrix, bias = self._from_stack(scope, "gate_up_proj", index)
            up = program.pack([matrix], Role.EXPERT_UP, bias, up_rows(layer, channels), gated=gated)
        else:
            up = (scope / index).pack(self.stored_expert.up, Role.EXPERT_UP, up_rows(layer, channels), gated=gated)
        return up, program.pack_columns(down, Role.EXPERT_DOWN, down_bias, channels)

    def _from_stack(self, scope: Scope, name: str, index: int) -> tuple[NamedMatrix, Tensor | None]:
        weight = scope.tensor(name)[index]
        bias = scope.tensor(f"{name}_bias")[index] if f"{name}_bias" in scope else None
        return NamedMatrix([scope.path + name], weight.T if self.transposed else weight), bias


def _add_shared_expert(scope: Scope, layer: Layer, x: Tensor) -> None:
    """Every row takes it, as much as a gate of its own says."""
    program, expert = scope.program, Mlp("shared_expert")
    inner, gate = expert.activate(scope, layer, x), router_logits(scope, "shared_expert_gate", x)
    program.ops.append(program.kernels.gate(gate, inner.x, inner.x, program.rows, Gate.SIGMOID))
    expert.add_output(scope, inner)


def router_logits(scope: Scope, name: str, x: Tensor) -> Tensor:
    program, router = scope.program, scope.pack([name], Role.ROUTER)
    logits = program.buffer("router", router.outputs)
    program.ops.append(router.multiply(x, logits, program.rows))
    return logits
