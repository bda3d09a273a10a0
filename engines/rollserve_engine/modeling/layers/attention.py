"""Causal self-attention, with grouped queries."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ...kernels.collectives import Partition
from ...kernels.interface import AttentionConfig, Gate
from ...metadata.description import Attention, Layer, Norm
from ...metadata.roles import Role
from ..program import Attend, Scope
from ..sharding import Sharded, divide_heads, section, side_by_side
from .norm import normalize
from .rope import rotate


def _kinds(attention: Attention) -> int:
    """How many of the queries, keys and values it projects."""
    return 1 if attention.shared_with is not None else 2 if attention.values_from_keys else 3


def _column_order(attention: Attention, heads: int, size: int) -> Tensor | None:
    """Of a projection that has several parts of a head together: the queries, keys, values and any gates, apart."""
    columns = torch.arange(size).view(-1, attention.head_width)
    if attention.interleaved:
        return columns.view(heads, 3, -1).transpose(0, 1).flatten()
    if attention.output_gate:
        return torch.cat([columns[: 2 * heads : 2], columns[2 * heads :], columns[1 : 2 * heads : 2]]).flatten()
    return None


@dataclass(frozen=True)
class SelfAttention:
    """The names of its modules. The defaults are Llama's."""

    name: str = "self_attn"
    qkv: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")
    output: str = "o_proj"
    head_norms: tuple[str, str] = ("q_norm", "k_norm")

    def attend(self, scope: Scope, layer: Layer, x: Tensor) -> Sharded:
        scope, program, attention = scope / self.name, scope.program, layer.attention
        assert isinstance(attention, Attention)
        queries, rows = self._divide(scope, attention)
        heads = queries.length
        projected = self._project(scope, attention, x, heads, rows)
        kv_heads = (projected.shape[1] - heads * (1 + attention.output_gate)) // 2
        q, k, v, gate = projected.tensor_split([heads, heads + kv_heads, heads + 2 * kv_heads], dim=1)
        self._normalize(scope, attention, layer.norm, q, k, v)
        if attention.rope:
            rotate(program, attention.rope, projected[:, : heads + kv_heads])

        sinks = None
        if attention.sinks:
            sinks = scope.tensor("sinks")[queries.own].to(program.kernels.device, torch.float32, copy=True)
        config = AttentionConfig(attention.scale, attention.window, attention.softcap, sinks, attention.bidirectional)
        attended = program.buffer("attended", heads * attention.head_width)
        program.attend(Attend(q, k, v, attended.unflatten(1, (heads, -1)), config), attention.shared_with)
        if attention.output_gate:
            program.ops.append(program.kernels.gate(gate.flatten(1), attended, attended, program.rows, Gate.SIGMOID))
        program.end_mixing(attended)
        return Sharded(attended, queries.times(attention.head_width))

    def _divide(self, scope: Scope, attention: Attention) -> tuple[Partition, list[slice]]:
        """The query heads of each rank, and this rank's rows of the projections."""
        program, width, kinds = scope.program, attention.head_width, _kinds(attention)
        heads, per_query = (scope / self.output).matrix.weight.shape[1] // width, width * (1 + attention.output_gate)
        if attention.shared_with is None:
            kv_heads = (scope.outputs(self.qkv[:kinds]) - heads * per_query) // (width * (kinds - 1))
            program.kv_heads[scope.layer_index] = kv_heads
        else:
            kv_heads = program.kv_heads[attention.shared_with]
        queries, own = divide_heads(heads, kv_heads, program.packer)
        if attention.interleaved:
            return queries, [queries.times(3 * width).own]
        keys = kv_heads * width, slice(own.start * width, own.stop * width)
        return queries, side_by_side(section(queries.times(per_query)), *[keys] * (kinds - 1))

    def _project(self, scope: Scope, attention: Attention, x: Tensor, heads: int, rows: list[slice]) -> Tensor:
        """As [rows, heads, width]: the queries, and then any keys, values and gates."""
        program, width = scope.program, attention.head_width
        projection = scope.pack(self.qkv[: _kinds(attention)], Role.QKV, rows)
        size = 2 * projection.outputs - heads * width if _kinds(attention) == 2 else projection.outputs
        qkv, order = program.buffer("qkv", size), _column_order(attention, heads, size)
        projected = qkv if order is None else program.buffer("interleaved", size)
        program.ops.append(projection.multiply(x, projected[:, : projection.outputs], program.rows))
        if order is not None:
            program.ops.append(program.kernels.gather(projected, order, qkv, program.rows))
        return torch.unflatten(qkv, 1, (-1, width))

    def _normalize(self, scope: Scope, attention: Attention, norm: Norm, q: Tensor, k: Tensor, v: Tensor) -> None:
        program, has_keys = scope.program, attention.shared_with is None
        if attention.value_norm and has_keys:
            source, ones = k if attention.values_from_keys else v, torch.ones(attention.head_width)
            program.ops.append(program.kernels.rms_norm(source, ones, norm.epsilon, v, program.rows))
        if attention.head_norms:
            normalize(scope / self.head_norms[0], norm, q, q)
            if has_keys:
                normalize(scope / self.head_norms[1], norm, k, k)

    def add_output(self, scope: Scope, attended: Sharded) -> None:
        (scope / self.name).add_to_residual(self.output, Role.ATTENTION_OUTPUT, attended)
