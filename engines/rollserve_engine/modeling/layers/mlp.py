"""The feed-forward part of a layer."""

from dataclasses import dataclass

from torch import Tensor

from ...metadata.description import Activation, Layer
from ...metadata.roles import Role
from ..program import Scope


@dataclass(frozen=True)
class Mlp:
    """The names of its modules. The defaults are Llama's."""

    name: str = "mlp"
    up: tuple[str, ...] = ("gate_proj", "up_proj")  # A gate comes first, as a matrix or as half of one.
    down: str = "down_proj"

    def activate(self, scope: Scope, layer: Layer, x: Tensor) -> Tensor:
        program, gated = scope.program, layer.activation is Activation.GATED_SILU
        up = (scope / self.name).pack(self.up, Role.MLP_UP, gated=gated)
        intermediate = program.buffer("intermediate", up.outputs)
        program.ops.append(up.multiply(x, intermediate, program.rows))
        if not gated:
            exact = layer.activation is Activation.GELU
            program.ops.append(program.kernels.gelu(intermediate, intermediate, program.rows, exact=exact))
        return intermediate

    def add_output(self, scope: Scope, intermediate: Tensor) -> None:
        (scope / self.name).add_to_residual(self.down, Role.MLP_DOWN, intermediate)
