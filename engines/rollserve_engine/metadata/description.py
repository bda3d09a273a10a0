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
    output_gate: bool = False  # Each head's query is followed by a gate for its output.
    bidirectional: bool = False  # The tokens of an image see one another.


@dataclass(frozen=True)
class DeltaNet:
    """Gated DeltaNet, in place of attention."""

    key_heads: int
    value_heads: int
    key_width: int
    value_width: int
    epsilon: float  # of its output's norm


@dataclass(frozen=True)
class Experts:
    top_k: int
    normalized: bool = True  # The chosen experts' weights add up to 1.
    shared: bool = False  # One more takes every token.


@dataclass(frozen=True)
class Layer:
    norm: Norm
    attention: Attention | DeltaNet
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
    pad_token_id: int = 0  # what an image's tokens count as, where their features do not replace the embedding
    deepstack: int = 0  # how many of the first layers add more of those features
