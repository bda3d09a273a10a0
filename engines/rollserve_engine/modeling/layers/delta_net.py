"""Gated DeltaNet: linear attention, whose memory is a state of fixed size."""

import torch
from torch import Tensor

from ...kernels.collectives import Partition
from ...kernels.interface import DeltaWeights, Gate, StateShape
from ...metadata.description import DeltaNet, Norm
from ...metadata.roles import Role
from ...weights.views import take_rows
from ..program import Recur, Scope
from ..sharding import Sharded, divide, section, side_by_side
from .norm import normalize


def _rows(key_heads: Partition, widths: list[int]) -> list[slice]:
    return side_by_side(*(section(key_heads.times(width)) for width in widths))


def _project(scope: Scope, shape: StateShape, key_heads: Partition, x: Tensor) -> Tensor:
    """Each row has the queries, keys and values, the output's gate, and then the update's two gates."""
    program, by_head = scope.program, "in_proj_qkvz.weight" in scope
    group = shape.value_heads // shape.key_heads
    widths = [shape.key_width] * 2 + [group * shape.value_width] * 2  # of each part, for one key head
    if by_head:
        large = scope.pack(["in_proj_qkvz"], Role.QKV, _rows(key_heads, [sum(widths)]))
        small = scope.pack(["in_proj_ba"], Role.ROUTER, _rows(key_heads, [2 * group]))
    else:
        large = scope.pack(["in_proj_qkv", "in_proj_z"], Role.QKV, _rows(key_heads, widths))
        small = scope.pack(["in_proj_b", "in_proj_a"], Role.ROUTER, _rows(key_heads, [group] * 2))
    projected = program.buffer("delta net", large.outputs + small.outputs)
    program.ops.append(large.multiply(x, projected[:, : large.outputs], program.rows))
    program.ops.append(small.multiply(x, projected[:, large.outputs :], program.rows))
    if not by_head:
        return projected
    # Qwen3-Next's matrices have all the rows of one key head together.
    ordered = program.buffer("delta net in order", projected.shape[1])
    qkvz, ba = torch.arange(projected.shape[1]).split([large.outputs, small.outputs])
    parts = qkvz.view(shape.key_heads, -1).split(widths, dim=1)
    columns = torch.cat([part.flatten() for part in (*parts, *ba.view(shape.key_heads, -1).chunk(2, dim=1))])
    program.ops.append(program.kernels.gather(projected, columns, ordered, program.rows))
    return ordered


def add_delta_net(scope: Scope, net: DeltaNet, x: Tensor) -> None:
    program, group = scope.program, net.value_heads // net.key_heads
    key_heads = divide(net.key_heads, program.packer, "linear attention heads")
    value_heads, channels = key_heads.times(group), _rows(key_heads, [net.key_width] * 2 + [group * net.value_width])
    conv = take_rows(scope.tensor("conv1d.weight").float().flatten(1), channels).clone()
    shape = StateShape(key_heads.length, value_heads.length, net.key_width, net.value_width, conv.shape[1])
    values, gates = shape.value_heads * net.value_width, [shape.value_heads] * 2
    qkv, z, b, a = _project(scope, shape, key_heads, x).split([shape.channels, values, *gates], dim=1)
    rates, dt_bias = (scope.tensor(name).float()[value_heads.own].clone() for name in ("A_log", "dt_bias"))
    out = program.buffer("attended", values)
    program.recur(Recur(qkv, b, a, out, DeltaWeights(conv, rates.exp(), dt_bias)), shape)
    heads = out.unflatten(1, (shape.value_heads, -1))
    normalize(scope / "norm", Norm(net.epsilon), heads, heads)
    program.ops.append(program.kernels.gate(z, out, out, program.rows, Gate.SILU))
    program.end_mixing(out)
    scope.add_to_residual("out_proj", Role.ATTENTION_OUTPUT, Sharded(out, value_heads.times(net.value_width)))
