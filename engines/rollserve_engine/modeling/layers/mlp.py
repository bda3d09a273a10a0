"""The feed-forward part of a layer."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ...kernels.collectives import Partition
from ...kernels.interface import Gate, Kernels, Rows
from ...metadata.description import Activation, ClampedSwiglu, Layer
from ...metadata.roles import Role
from ..program import Scope
from ..sharding import Sharded, divide_aligned, section, side_by_side


def apply_gate(kernels: Kernels[Any], layer: Layer, x: Tensor, out: Tensor, rows: Rows) -> Any:
    """For the activations that a product does not apply by itself."""
    if isinstance(layer.activation, ClampedSwiglu):
        return kernels.clamped_swiglu(x, out, rows, layer.activation.alpha, layer.activation.limit)
    gate, value = x.chunk(2, dim=1)
    return kernels.gate(gate, value, out, rows, Gate.TANH_GELU)


def up_rows(layer: Layer, channels: Partition) -> list[slice]:
    """This rank's rows of the matrices before the activation."""
    if isinstance(layer.activation, ClampedSwiglu):
        return [channels.times(2).own]
    has_gate = layer.activation in (Activation.GATED_SILU, Activation.GATED_GELU)
    return side_by_side(*[section(channels)] * (1 + has_gate))


@dataclass(frozen=True)
class Mlp:
    """The names of its modules. The defaults are Llama's."""

    name: str = "mlp"
    up: tuple[str, ...] = ("gate_proj", "up_proj")  # A gate comes first, as a matrix or as half of one.
    down: str = "down_proj"

    def activate(self, scope: Scope, layer: Layer, x: Tensor) -> Sharded:
        program, gated = scope.program, layer.activation is Activation.GATED_SILU
        channels = divide_aligned((scope / self.name / self.down).matrix.weight.shape[1], program.packer)
        up = (scope / self.name).pack(self.up, Role.MLP_UP, up_rows(layer, channels), gated=gated)
        product = program.buffer("intermediate", up.outputs)
        program.ops.append(up.multiply(x, product, program.rows))
        if layer.activation is Activation.GATED_GELU:
            intermediate = program.buffer("gated", up.outputs // 2)
            program.ops.append(apply_gate(program.kernels, layer, product, intermediate, program.rows))
            return Sharded(intermediate, channels)
        if not gated:
            exact = layer.activation is Activation.GELU
            program.ops.append(program.kernels.gelu(product, product, program.rows, exact=exact))
        return Sharded(product, channels)

    def add_output(self, scope: Scope, intermediate: Sharded) -> None:
        (scope / self.name).add_to_residual(self.down, Role.MLP_DOWN, intermediate)
