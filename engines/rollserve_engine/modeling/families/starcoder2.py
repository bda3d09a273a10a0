"""StarCoder2."""

from ..layers.block import PreNormBlock
from ..layers.mlp import Mlp
from .family import Family

STARCODER2 = Family(PreNormBlock(mlp=Mlp(up=("c_fc",), down="c_proj")))
