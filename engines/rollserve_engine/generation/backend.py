"""What the engine needs from a back end. Users subclass it (`option.backend_class`), so these names are fixed."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, Self

from torch import Tensor

from ..kernels.interface import SampleKernel
from ..protocol.base import Message
from ..protocol.config import EngineConfig
from ..protocol.control import Coverage
from ..protocol.generate import PromptImage
from ..protocol.sampling_params import LoraRequest
from ..storage.prefixes import PrefixStore
from . import sequence as sequences
from .defaults import GenerationDefaults
from .sampler import Sampler
from .sequence import Chunk
from .tokenizer import Tokenizer

Report = Callable[[Message], None]  # sends progress to the front end during a load
ROW_COST = 0.07  # of one more row, as a share of a small step, which is bound by reading the weights


class LoadError(Exception):
    """A load failed for a reason that the message gives in full; no traceback is needed."""


@dataclass(frozen=True)
class Capacity:
    blocks: int  # of the key-value cache
    block_size: int
    # Prompt plus output; never more than the blocks hold. With `encodes_prompt` it bounds each of the two, and the
    # blocks hold both.
    max_length: int
    prefill_tokens: int  # the most prompt tokens in one step
    vocabulary_size: int
    shares_prefixes: bool = True  # prefix caching: several sequences may read one block
    gentle_chunk: int | None = None  # the chunk size for a prompt longer than `prefill_tokens` while others decode
    idle_blocks: int | None = None  # the initial limit on cached blocks that no sequence uses; None for no limit
    encodes_prompt: bool = False  # an encoder-decoder: the output does not continue the prompt
    decoder_start_id: int | None = None  # what an encoder-decoder's output follows
    draft_length: int = 0  # the most draft tokens in a chunk; 0 unless a later chunk can overwrite them in the cache
    short_rope_length: int | None = None  # A sequence that outgrows this is computed anew, with `Chunk.long_rope`.
    sliding_window: int | None = None  # Layers with a window keep only that, in `window_blocks` blocks of their own.
    window_blocks: int = 0
    state_slots: int = 0  # for the state of recurrent layers
    bidirectional_tokens: int = 0  # the most that an image has, if its tokens attend to one another
    heavy_rows: int | None = None  # a step's rows for the clients that hold far more sequences than another


class Result(NamedTuple):
    """The answer to one chunk. `logits` need stay valid only until the next `submit`."""

    id: int
    logits: Tensor | None = None  # [chunk.logit_count, vocabulary]
    best: tuple[int, float] | None = None  # the last row's argmax and its log-probability, if already known
    error: str | None = None
    earlier_best: Sequence[tuple[int, float] | None] = ()  # the same as `best`, for the rows before the last

    def by_row(self) -> list["Result"]:
        assert self.logits is not None
        best = [*(self.earlier_best or [None] * (len(self.logits) - 1)), self.best]
        return [Result(self.id, *row) for row in zip(self.logits.split(1), best, strict=True)]


class Adapters(Protocol):
    """A back end's LoRA adapters."""

    held: dict[int, Any]  # what `read` gave, for each id that a chunk may name

    def read(self, adapter: LoraRequest) -> Any:
        """Called on a side thread. Raises LoadError for an adapter that cannot be applied exactly."""


class Placeholder(NamedTuple):
    """What stands for an image in a prompt."""

    digest: bytes
    text: str
    tokens: int  # how many of the text's tokens get features
    columns: int


class ImageEncoder(ABC):
    """A back end's vision tower. Both methods are called on side threads."""

    marker: str  # what the chat template writes for an image
    token_id: int  # of the tokens that get features
    threads: int  # for the next image

    @abstractmethod
    def placeholder(self, image: PromptImage) -> Placeholder:
        """Raises InvalidRequest for a file that cannot be used."""

    @abstractmethod
    def encode(self, image: PromptImage, pause: Callable[[], None]) -> Tensor:
        """It calls `pause` often. Before the first call it runs beside the steps, and after that between them."""


class Drafter(ABC):
    """Proposes draft tokens for speculative decoding."""

    cost = 0.0  # of drafting one token, as a share of a step
    first_estimate = 0.5  # of the acceptance rate

    @abstractmethod
    def propose(self, sequence: sequences.Sequence, sampler: Sampler, count: int) -> list[int]:
        """Up to `count` tokens. It must leave the sampler as it is."""

    @abstractmethod
    def release(self, sequence_id: int) -> None: ...

    def set_threads(self, threads: int) -> None:  # noqa: B027 - only a draft model cares
        """Called when the main model's thread count changes."""


class Backend(ABC):
    tokenizer: Tokenizer
    eos_token_ids: frozenset[int]
    capacity: Capacity
    description: str
    trouble: str | None = None  # why it is unavailable for now, if it is
    draw_tokens: SampleKernel | None = None  # a sampling kernel that is faster than torch
    generation_defaults = GenerationDefaults()
    drafters: Sequence[Drafter] = ()
    adapters: Adapters | None = None
    why_no_adapters = "only the HuggingFace back end applies adapters per request"
    images: ImageEncoder | None = None
    why_no_images = "only the HuggingFace back end takes them"
    prefix_store: PrefixStore | None = None
    mapped_from, mapped_bytes = "", 0  # as in `Ready`
    samples_on_device: bool = False  # its logits are costly to read, so the batch sampler is used

    @classmethod
    @abstractmethod
    def load(cls, request: EngineConfig, report: Report) -> Self: ...

    def announce(self, sequence_id: int, prompt_length: int, max_length: int) -> None:  # noqa: B027 - few care
        """A sequence is about to start, or to start again after a preemption. It will not pass `max_length` tokens."""

    def row_cost(self, sequence_id: int, batch_size: int) -> float:
        """What a draft token of this sequence costs all that run, as a share of a step. Infinite forbids drafts."""
        return ROW_COST * batch_size

    @abstractmethod
    def submit(self, chunks: Sequence[Chunk]) -> None:
        """Start on these chunks. Each must get exactly one result, even if its sequence is released first."""

    @abstractmethod
    def collect(self) -> list[Result]:
        """Whichever chunks are done, in any order. A slow back end returns now and then with none."""

    def cached_tensors(self, kind: int, block: int) -> list[Tensor]:
        """With a `prefix_store`: the contiguous tensors that hold a block. It is called on side threads.

        `kind` counts full attention, sliding windows and recurrent state, of which a model may lack the last two.
        """
        raise NotImplementedError

    def take_notices(self) -> list[Message]:
        """Events for slow chunks: `Preempted` when one starts to wait its turn, `Advanced` while it makes progress."""
        return []

    def take_coverage(self) -> Coverage | None:
        """Which servers of a Petals swarm hold which blocks, if that was looked up since the last call."""
        return None

    def release(self, sequence_id: int) -> None:  # noqa: B027 - a paged back end keeps nothing per sequence
        """The sequence has ended, or was preempted and will start again."""

    def set_threads(self, threads: int) -> None:  # noqa: B027 - only a back end on the CPU cares
        """Use this many cores from the next step on."""

    def keep_alive(self) -> None:  # noqa: B027 - only a back end with other processes cares
        """Called about once a second while there are no jobs."""

    def follow(self) -> None:
        """On every rank but the first, in place of the engine: wait for one step, and take part in it."""
        raise NotImplementedError
