"""Causal self-attention, with grouped queries."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ...kernels.interface import AttentionConfig
from ...metadata.description import Attention, Layer
from ...metadata.roles import Role
from ..program import Attend, Scope
from .norm import normalize
from .rope import rotate


@dataclass(frozen=True)
class SelfAttention:
    """The names of its modules. The defaults are Llama's."""

    name: str = "self_attn"
    qkv: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")
    output: str = "o_proj"
    head_norms: tuple[str, str] = ("q_norm", "k_norm")

    def attend(self, scope: Scope, layer: Layer, x: Tensor) -> Tensor:
        scope, program, attention = scope / self.name, scope.program, layer.attention
        width = attention.head_width
        heads = (scope / self.output).matrix.weight.shape[1] // width
        all_heads = self._project(scope, attention, x, heads)
        if attention.shared_with is None:
            kv_heads = (all_heads.shape[1] - heads) // 2
            q, k, v = all_heads.split([heads, kv_heads, kv_heads], dim=1)
            normed = [q, k]
        else:
            q, k, v = all_heads, *program.attentions[attention.shared_with][1:3]
            normed, kv_heads = [q], 0
        if attention.value_norm and kv_heads:
            source = k if attention.values_from_keys else v
            program.ops.append(program.kernels.rms_norm(source, torch.ones(width), layer.norm.epsilon, v, program.rows))
        for name, part in zip(self.head_norms, normed if attention.head_norms else (), strict=False):
            normalize(scope / name, layer.norm, part, part)
        if attention.rope:
            rotate(program, attention.rope, all_heads[:, : heads + kv_heads])

        sinks = scope.tensor("sinks").to(program.kernels.device, torch.float32, copy=True) if attention.sinks else None
        config = AttentionConfig(attention.scale, attention.window, attention.softcap, sinks)
        attended = program.buffer("attended", heads * width)
        program.ops.append(Attend(q, k, v, attended.unflatten(1, (heads, width)), config, attention.shared_with))
        return attended

    def _project(self, scope: Scope, attention: Attention, x: Tensor, heads: int) -> Tensor:
        """As [rows, heads, width]: the queries, and then any keys and values."""
        program, width = scope.program, attention.head_width
        count = 1 if attention.shared_with is not None else 2 if attention.values_from_keys else None
        projection = scope.pack(self.qkv[:count], Role.QKV)
        size = 2 * projection.outputs - heads * width if count == 2 else projection.outputs
        qkv = program.buffer(f"qkv of {scope.path}" if attention.is_shared else "qkv", size)
        projected = program.buffer("interleaved", size) if attention.interleaved else qkv
        program.ops.append(projection.multiply(x, projected[:, : projection.outputs], program.rows))
        if attention.interleaved:
            program.ops.append(program.kernels.transpose(projected.unflatten(1, (heads, 3, width)), qkv, program.rows))
        return torch.unflatten(qkv, 1, (-1, width))

    def add_output(self, scope: Scope, attended: Tensor) -> None:
        (scope / self.name).add_to_residual(self.output, Role.ATTENTION_OUTPUT, attended)
