"""GPT-NeoX and Pythia."""

from ..layers.attention import SelfAttention
from ..layers.block import PreNormBlock
from ..layers.mlp import Mlp
from .family import Family

GPT_NEOX = Family(
    PreNormBlock(
        SelfAttention("attention", qkv=("query_key_value",), output="dense"),
        Mlp(up=("dense_h_to_4h",), down="dense_4h_to_h"),
    ),
    decoder="gpt_neox",
    embedding="embed_in",
    final_norm="final_layer_norm",
    stored_head="embed_out",
)
