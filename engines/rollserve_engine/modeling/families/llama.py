"""Llama, and those that differ from it only in their description: Mistral, Qwen2 and Qwen3."""

from ..layers.block import PreNormBlock
from .family import Family

LLAMA = Family(PreNormBlock())
