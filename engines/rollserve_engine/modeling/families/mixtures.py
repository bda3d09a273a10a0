"""Llama with a mixture of experts: Mixtral, Qwen3-MoE and gpt-oss."""

from ..layers.block import PreNormBlock
from ..layers.experts import Mixture
from ..layers.mlp import Mlp
from .family import Family

QWEN3_MOE = Family(PreNormBlock())
MIXTRAL = Family(
    PreNormBlock(mixture=Mixture(stored_name="block_sparse_moe", stored_expert=Mlp(up=("w1", "w3"), down="w2")))
)
GPT_OSS = Family(PreNormBlock(mixture=Mixture(router="router", transposed=True)))
