"""Gated DeltaNet: linear attention, whose memory is a state of fixed size."""

import torch
from torch import Tensor

from ...kernels.interface import DeltaWeights, Gate, StateShape
from ...metadata.description import DeltaNet, Norm
from ...metadata.roles import Role
from ..program import Recur, Scope
from .norm import normalize


def _project(scope: Scope, shape: StateShape, x: Tensor) -> Tensor:
    """Each row has the queries, keys and values, the output's gate, and then the update's two gates."""
    program, by_head = scope.program, "in_proj_qkvz.weight" in scope
    large = scope.pack(["in_proj_qkvz"] if by_head else ["in_proj_qkv", "in_proj_z"], Role.QKV)
    small = scope.pack(["in_proj_ba"] if by_head else ["in_proj_b", "in_proj_a"], Role.ROUTER)
    projected = program.buffer("delta net", large.outputs + small.outputs)
    program.ops.append(large.multiply(x, projected[:, : large.outputs], program.rows))
    program.ops.append(small.multiply(x, projected[:, large.outputs :], program.rows))
    if not by_head:
        return projected
    # Qwen3-Next's matrices have all the rows of one key head together.
    group, ordered = shape.value_heads // shape.key_heads, program.buffer("delta net in order", projected.shape[1])
    qkvz, ba = torch.arange(projected.shape[1]).split([large.outputs, small.outputs])
    parts = qkvz.view(shape.key_heads, -1).split([shape.key_width] * 2 + [group * shape.value_width] * 2, dim=1)
    columns = torch.cat([part.flatten() for part in (*parts, *ba.view(shape.key_heads, -1).chunk(2, dim=1))])
    program.ops.append(program.kernels.gather(projected, columns, ordered, program.rows))
    return ordered


def add_delta_net(scope: Scope, net: DeltaNet, x: Tensor) -> None:
    program, conv = scope.program, scope.tensor("conv1d.weight").float().flatten(1).clone()
    shape = StateShape(net.key_heads, net.value_heads, net.key_width, net.value_width, conv.shape[1])
    values = net.value_heads * net.value_width
    qkv, z, b, a = _project(scope, shape, x).split([shape.channels, values, net.value_heads, net.value_heads], dim=1)
    weights = DeltaWeights(conv, scope.tensor("A_log").float().exp(), scope.tensor("dt_bias").float().clone())
    out = program.buffer("attended", values)
    program.recur(Recur(qkv, b, a, out, weights), shape)
    heads = out.unflatten(1, (net.value_heads, -1))
    normalize(scope / "norm", Norm(net.epsilon), heads, heads)
    program.ops.append(program.kernels.gate(z, out, out, program.rows, Gate.SILU))
    program.end_mixing(out)
    scope.add_to_residual("out_proj", Role.ATTENTION_OUTPUT, out)
