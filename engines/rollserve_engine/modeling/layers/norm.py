"""RMSNorm and LayerNorm."""

from torch import Tensor

from ...metadata.description import Norm
from ..program import Scope


def normalize(scope: Scope, norm: Norm, x: Tensor, out: Tensor) -> None:
    """Over the last axis of [rows, groups, width]."""
    program, weight = scope.program, scope.tensor("weight").float() + norm.offset
    if norm.centered:
        op = program.kernels.layer_norm(x, weight, scope.tensor("bias"), norm.epsilon, out, program.rows)
    else:
        op = program.kernels.rms_norm(x, weight, norm.epsilon, out, program.rows)
    program.ops.append(op)


def normed_residual(scope: Scope, norm: Norm) -> Tensor:
    normalize(scope, norm, scope.program.residual[:, None], scope.program.normed[:, None])
    return scope.program.normed
