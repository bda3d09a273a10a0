"""Qwen3-Next and Qwen3.5, in which most layers have Gated DeltaNet in place of attention."""

from ...metadata.description import DeltaNet, Layer
from ..layers.block import PreNormBlock
from ..layers.delta_net import add_delta_net
from ..layers.norm import normed_residual
from ..program import Scope
from .family import Family


def _layer(scope: Scope, layer: Layer) -> None:
    block = PreNormBlock()
    if isinstance(layer.attention, DeltaNet):
        add_delta_net(scope / "linear_attn", layer.attention, normed_residual(scope / block.attention_norm, layer.norm))
        block.add_mlp(scope, layer)
    else:
        block(scope, layer)


QWEN3_NEXT = Family(_layer)
