"""What a family's file declares."""

from collections.abc import Callable
from typing import NamedTuple

from ...metadata.description import Description, Layer
from ..program import Scope


class Family(NamedTuple):
    """How to record one layer, and the names of the modules around the layers. The defaults are Llama's."""

    layer: Callable[[Scope, Layer], None]
    before_layers: Callable[[Scope, Description], None] | None = None
    decoder: str = "model"
    # In the decoder
    embedding: str = "embed_tokens"
    positions: str | None = None  # a learned table, in place of RoPE
    layers: str = "layers"
    final_norm: str = "norm"
    # Beside it
    stored_head: str = "lm_head"  # as the files call it; a transformers model always says `lm_head`
    transposed: bool = False  # The layers' matrices are stored [inputs, outputs].
