"""What a runner may ask of a set of kernels.

An operation is bound to its buffers once and can then run any number of times. It reads how many rows are live from a
`Rows`, so one recorded program serves every batch size.
"""

import ctypes
from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Generic, NamedTuple, Self, TypeVar

import torch
from torch import Tensor

from ..metadata.roles import Role

BLOCK_SIZE = 16
L2_EPSILON = 1e-6  # of the norm that Gated DeltaNet gives its queries and keys

Op = TypeVar("Op")
Rows = ctypes.c_int64  # the batch's row count, which operations read each time they run
Consumed = Callable[[Tensor], None]  # called with source rows once they are packed, so that it can free them


def no_op(rows: Tensor) -> None:
    """The `Consumed` that frees nothing."""


def in_order(functions: Sequence[Callable[[], object]]) -> Callable[[], None]:
    def run() -> None:
        for function in functions:
            function()

    return run


class Span(NamedTuple):
    """Consecutive tokens of one sequence. The spans of a step lie end to end in the batch's rows."""

    start: int
    length: int
    blocks: Sequence[int]
    bidirectional: bool = False  # Its tokens see one another, in the layers that allow that.


class CacheShape(NamedTuple):
    """What one layer stores for one token."""

    heads: int
    key_width: int
    value_width: int

    @property
    def elements(self) -> int:
        return self.heads * (self.key_width + self.value_width)

    @staticmethod
    def vector_bytes(width: int, dtype: torch.dtype) -> int:
        """Of one head's key or value. In 8 bits it has a float32 scale too."""
        return width + 4 if dtype == torch.int8 else width * dtype.itemsize

    def bytes(self, dtype: torch.dtype) -> int:
        return self.heads * (self.vector_bytes(self.key_width, dtype) + self.vector_bytes(self.value_width, dtype))


class StateShape(NamedTuple):
    """What one Gated DeltaNet layer stores for one sequence, in float32."""

    key_heads: int
    value_heads: int
    key_width: int
    value_width: int
    conv_length: int

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_width + self.value_heads * self.value_width

    @property
    def history_elements(self) -> int:
        return (self.conv_length - 1) * self.channels

    @property
    def elements(self) -> int:
        return self.history_elements + self.value_heads * self.key_width * self.value_width


@dataclass
class CacheLayout:
    """What a model's layers store, in their order."""

    attention: list[tuple[CacheShape, int | None]] = field(default_factory=list)  # each with its sliding window
    states: list[StateShape] = field(default_factory=list)

    @property
    def window(self) -> int | None:
        return max((window for _, window in self.attention if window), default=None)


class DeltaWeights(NamedTuple):
    """In float32."""

    conv: Tensor  # [channels, length]
    rates: Tensor  # of each head's decay
    dt_bias: Tensor


class Gate(Enum):
    TANH_GELU = auto()
    SILU = auto()
    SIGMOID = auto()


@dataclass(frozen=True)
class AttentionConfig:
    scale: float
    window: int | None = None
    softcap: float | None = None
    sinks: Tensor | None = None
    bidirectional: bool = False  # It follows `Span.bidirectional`.


class SampleRequest(NamedTuple):
    """What a kernel needs to sample one token."""

    logits: Tensor  # one dense float32 row with no NaN
    seen: "array[int]"  # the tokens to penalise, each once
    keys: tuple[int, int]  # of the noise: a hash of the seed and the position
    penalty: float  # for repetition
    temperature: float
    top_k: int
    top_p: float
    min_p: float


# Gives each request's token, and that token's logit minus the highest logit.
SampleKernel = Callable[[Sequence[SampleRequest]], list[tuple[int, float]]]


class Linear(ABC, Generic[Op]):
    """A linear layer over packed weights. Every matrix product goes through one."""

    inputs: int
    outputs: int

    @abstractmethod
    def multiply(self, x: Tensor, out: Tensor, rows: Rows, *, accumulate: bool = False) -> Op:
        """Set `out` to `x @ weight.T + bias`, or add that to it."""

    def multiply_in_python(self, x: Tensor, out: Tensor, rows: Rows, accumulate: bool) -> Callable[[], object]:
        write = Tensor.add_ if accumulate else Tensor.copy_
        return lambda: write(out[: rows.value], self(x[: rows.value]))

    @abstractmethod
    def __call__(self, x: Tensor) -> Tensor:
        """The same product, computed now, into a new tensor."""

    @abstractmethod
    def lookup(self, ids: Tensor) -> Tensor:
        """Rows of the weight, so that an embedding tied to the output head needs no copy of its own."""


class PagedCache(ABC, Generic[Op]):
    """Keys and values of all layers, in blocks of `BLOCK_SIZE` tokens."""

    @abstractmethod
    def begin_step(self, spans: Sequence[Span]) -> None:
        """Say where the rows of the next batch belong."""

    @abstractmethod
    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, out: Tensor, rule: AttentionConfig) -> list[Op]:
        """Store `k` and `v`, then attend causally. All four tensors are [rows, heads, width].

        If `k` and `v` have no heads, an earlier call of this step has stored them.
        """

    @abstractmethod
    def tensors(self, block: int) -> list[Tensor]:
        """The contiguous views that hold all of a block."""

    def record(
        self, run: Callable[[], None], rows: Rows, max_rows: int, max_sequences: int, others: Sequence[Self] = ()
    ) -> Callable[[], None]:
        """`run` as CUDA graphs, where there are any. It must attend through these caches, and keep its buffers."""
        return run


StateUpdates = Sequence[tuple[int, int, int]]  # one sequence's: so many tokens, from a slot, into a slot


class StateCache(ABC, Generic[Op]):
    """The recurrent state of all layers, in slots. Slot -1 holds the state before any token."""

    @abstractmethod
    def begin_step(self, updates: Sequence[StateUpdates]) -> None:
        """Say which states the rows of the next batch pass through."""

    @abstractmethod
    def tensors(self, slot: int) -> list[Tensor]:
        """The contiguous views that hold all of a slot."""

    @abstractmethod
    def gated_delta(
        self, layer: int, qkv: Tensor, b: Tensor, a: Tensor, out: Tensor, weights: DeltaWeights
    ) -> list[Op]:
        """Convolve `qkv`, which may be overwritten, and apply the gated delta rule. `b` and `a` give its gates."""


class Routing(NamedTuple):
    experts: int
    top_k: int
    normalized: bool  # The softmax is over the chosen experts, and not over all.
    scales: Tensor | None = None  # of each expert's weight


class Router(ABC, Generic[Op]):
    """Takes a step's rows to one layer's experts and back. Between the two they are sorted by expert."""

    sorted_rows: Rows  # `top_k` for each of the step's

    @abstractmethod
    def route(self, logits: Tensor, x: Tensor, out: Tensor, rows: Rows) -> Op:
        """Choose each row's experts, and copy it to its place in `out` for each of them."""

    @abstractmethod
    def multiply(self, experts: Sequence[Linear[Op]], x: Tensor, out: Tensor) -> Op:
        """Each expert's product, on its own sorted rows."""

    @abstractmethod
    def combine(self, x: Tensor, out: Tensor, rows: Rows, *, accumulate: bool) -> Op:
        """Set each row of `out` to the weighted sum of its sorted rows in `x`, or add that to it."""


class Kernels(ABC, Generic[Op]):
    device: torch.device
    dtype: torch.dtype
    cache_dtype: torch.dtype
    description: str

    @property
    def devices(self) -> Sequence[torch.device]:
        return [self.device]

    def buffer(self, rows: int, width: int) -> Tensor:
        return torch.zeros(rows, width, dtype=self.dtype, device=self.device)

    def sampler(self, vocabulary: int) -> SampleKernel | None:
        """A sampling kernel that is faster than torch, if there is one."""
        return None

    def set_threads(self, threads: int) -> None:
        """Use this many cores from now on, if these kernels run on cores."""

    @abstractmethod
    def pack(
        self,
        weights: Sequence[Tensor],
        bias: Tensor | None = None,
        *,
        gated: bool = False,
        role: Role = Role.OTHER,
        consumed: Consumed = no_op,
    ) -> Linear[Op]:
        """Stack [outputs, inputs] matrices into one product. Gated, its halves give `silu(first) * second`."""

    @abstractmethod
    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float, out: Tensor, rows: Rows) -> Op:
        """Normalise the last axis of [rows, groups, width]."""

    @abstractmethod
    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, epsilon: float, out: Tensor, rows: Rows) -> Op:
        """LayerNorm over the last axis of [rows, groups, width]."""

    @abstractmethod
    def gelu(self, x: Tensor, out: Tensor, rows: Rows, *, exact: bool) -> Op:
        """GELU of [rows, width]: exact, or the tanh approximation."""

    @abstractmethod
    def gate(self, gate: Tensor, x: Tensor, out: Tensor, rows: Rows, function: Gate) -> Op:
        """Set `out` to `x` times that function of `gate`, which may have one column for all."""

    @abstractmethod
    def clamped_swiglu(self, x: Tensor, out: Tensor, rows: Rows, alpha: float, limit: float) -> Op:
        """gpt-oss's activation. In `x`, each gate is followed by the value that it gates."""

    @abstractmethod
    def add(self, x: Tensor, out: Tensor, rows: Rows, scale: float = 1.0) -> Op:
        """Set `out` to `(out + x) * scale`."""

    @abstractmethod
    def softcap(self, x: Tensor, cap: float, rows: Rows) -> Op:
        """Set `x` to `tanh(x / cap) * cap`."""

    @abstractmethod
    def router(self, routing: Routing, max_rows: int) -> Router[Op]: ...

    @abstractmethod
    def gather(self, x: Tensor, columns: Tensor, out: Tensor, rows: Rows) -> Op:
        """Set `out` to `x[:, columns]`."""

    @abstractmethod
    def rotate(self, x: Tensor, cos: Tensor, sin: Tensor, rows: Rows) -> Op:
        """Apply RoPE in place to [rows, heads, width]. With `cos` and `sin` [rows, n], to each head's first 2n."""

    @abstractmethod
    def cache(self, shapes: Sequence[CacheShape], blocks: int) -> PagedCache[Op]: ...

    @abstractmethod
    def state_cache(self, shapes: Sequence[StateShape], slots: int) -> StateCache[Op]: ...

    @abstractmethod
    def program(self, ops: Sequence[Op | Callable[[], object]]) -> Callable[[], None]:
        """A function that runs the operations in order. Any Python function may stand among them."""

    @abstractmethod
    def argmax_with_logprob(self, logits: Tensor) -> tuple[list[int], list[float]]:
        """Each row's argmax and that token's log-probability, which is NaN if the row is not usable."""
