"""GPT-2, and the first StarCoder."""

from ..layers.attention import SelfAttention
from ..layers.block import PreNormBlock
from ..layers.mlp import Mlp
from .family import Family

GPT_BIGCODE = Family(
    PreNormBlock(
        SelfAttention("attn", qkv=("c_attn",), output="c_proj"),
        Mlp(up=("c_fc",), down="c_proj"),
        attention_norm="ln_1",
        mlp_norm="ln_2",
    ),
    decoder="transformer",
    embedding="wte",
    positions="wpe",
    layers="h",
    final_norm="ln_f",
)
GPT2 = GPT_BIGCODE._replace(transposed=True)
