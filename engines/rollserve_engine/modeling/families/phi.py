"""Phi-1 and Phi-2; and Phi-3, which is Llama with its projections joined."""

from ..layers.attention import SelfAttention
from ..layers.block import PreNormBlock
from ..layers.mlp import Mlp
from .family import Family

PHI = Family(
    PreNormBlock(
        SelfAttention(output="dense", head_norms=("q_layernorm", "k_layernorm")),
        Mlp(up=("fc1",), down="fc2"),
        mlp_norm=None,
    ),
    final_norm="final_layernorm",
)
PHI3 = Family(PreNormBlock(SelfAttention(qkv=("qkv_proj",)), Mlp(up=("gate_up_proj",))))
