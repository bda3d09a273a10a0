"""Causal self-attention, with grouped queries."""

from dataclasses import dataclass

from torch import Tensor

from ...kernels.interface import AttentionConfig
from ...metadata.description import Layer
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
        projection, width = scope.pack(self.qkv, Role.QKV), attention.head_width
        heads = (scope / self.output).matrix.weight.shape[1] // width
        kv_heads = (projection.outputs // width - heads) // 2
        qkv = program.buffer("qkv", projection.outputs)
        projected = program.buffer("interleaved", projection.outputs) if attention.interleaved else qkv
        program.ops.append(projection.multiply(x, projected, program.rows))
        if attention.interleaved:
            program.ops.append(program.kernels.transpose(projected.unflatten(1, (heads, 3, width)), qkv, program.rows))

        all_heads = qkv.unflatten(1, (-1, width))
        q, k, v = all_heads.split([heads, kv_heads, kv_heads], dim=1)
        if attention.head_norms:
            for name, part in zip(self.head_norms, (q, k), strict=True):
                normalize(scope / name, layer.norm, part, part)
        if attention.rope:
            rotate(program, attention.rope, all_heads[:, : heads + kv_heads])
        attended, config = program.buffer("attended", heads * width), AttentionConfig(attention.scale, attention.window)
        program.ops.append(Attend(q, k, v, attended.unflatten(1, (heads, width)), config))
        return attended

    def add_output(self, scope: Scope, attended: Tensor) -> None:
        (scope / self.name).add_to_residual(self.output, Role.ATTENTION_OUTPUT, attended)
