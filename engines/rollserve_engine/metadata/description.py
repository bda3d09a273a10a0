"""What a decoder computes. `modeling` builds the fused runner's forward from this.

The widths of the matrices are not here: they come from the weights, which may be one rank's shard.
"""

from dataclasses import dataclass
from enum import Enum, auto

from .rope import Rope


class Activation(Enum):
    GATED_SILU = auto()
    GATED_GELU = auto()  # with the tanh approximation
    GELU = auto()
    TANH_GELU = auto()


@dataclass(frozen=True)
class ClampedSwiglu:
    """gpt-oss's activation."""

    alpha: float
    limit: float


@dataclass(frozen=True)
class Norm:
    epsilon: float
    centered: bool = False  # LayerNorm, and not RMSNorm
    offset: float = 0.0  # added to the stored weights


@dataclass(frozen=True)
class Attention:
    head_width: int
    scale: float
    rope: Rope | None = None
    window: int | None = None
    head_norms: bool = False  # of the queries and the keys
    interleaved: bool = False  # Each head's query, key and value lie together in one matrix.
    softcap: float | None = None
    sinks: bool = False
    value_norm: bool = False  # an RMSNorm without weights
    values_from_keys: bool = False  # One matrix gives both.
    shared_with: int | None = None  # It has no keys and values of its own, and reads this layer's.
    is_shared: bool = False  # Later layers read its keys and values.


@dataclass(frozen=True)
class Experts:
    top_k: int
    normalized: bool = True  # The chosen experts' weights add up to 1.


@dataclass(frozen=True)
class Layer:
    norm: Norm
    attention: Attention
    activation: Activation | ClampedSwiglu
    parallel: bool = False  # The MLP reads the layer's input, and not what the attention has added to it.
    experts: Experts | None = None


@dataclass(frozen=True)
class Description:
    model_type: str
    layers: tuple[Layer, ...]
    final_norm: Norm
    tied: bool  # The head is the embedding, unless the weights hold another.
    embedding_scale: float = 1.0
    logit_softcap: float | None = None
    per_layer_input_width: int = 0
    text_model: str = ""  # In a vision-language model, the module that holds the decoder.
