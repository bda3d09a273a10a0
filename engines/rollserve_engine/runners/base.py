"""What the runners have in common."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..generation.backend import LoadError
from ..generation.sequence import Chunk
from ..kernels.interface import CacheLayout, Kernels
from .cache import CacheSize, RunnerCache

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}  # by option.dtype


def open_device(name: str) -> torch.device:
    if name.startswith("cuda") and not torch.cuda.is_available():
        raise LoadError(
            f"torch {torch.__version__} cannot use this machine's GPU; load_on_devices=cpu serves without it"
        )
    return torch.device(name)


class Batch(NamedTuple):
    """A step's chunks, concatenated with no padding."""

    token_ids: Tensor
    positions: Tensor
    logit_rows: Tensor  # the rows whose logits are wanted
    chunks: Sequence[Chunk]


def flatten(chunks: Sequence[Chunk], device: torch.device) -> Batch:
    token_ids: list[int] = []
    positions: list[int] = []
    logit_rows: list[int] = []
    for chunk in chunks:
        token_ids += chunk.tokens
        positions += range(chunk.start, chunk.start + len(chunk.tokens))
        logit_rows += range(len(token_ids) - chunk.logit_count, len(token_ids))
    columns = torch.tensor(token_ids + positions + logit_rows).to(device, non_blocking=True)
    sizes = [len(token_ids), len(positions), len(logit_rows)]
    ids, position_ids, rows = columns.split(sizes)
    return Batch(ids, position_ids, rows, chunks)


def decoder_start(model: Any) -> int | None:
    """The token that an encoder-decoder's output follows."""
    if not model.config.is_encoder_decoder:
        return None
    settings = model.generation_config
    start = settings.bos_token_id if settings.decoder_start_token_id is None else settings.decoder_start_token_id
    if not isinstance(start, int):
        raise LoadError("an encoder-decoder needs a decoder_start_token_id in its generation_config.json")
    return start


class CacheBytes(NamedTuple):
    per_token: int
    per_sequence: int = 0
    per_window_token: int = 0  # the part of `per_token` that layers with a sliding window take
    per_state: int = 0  # of one slot


class StateLost(Exception):
    """A step failed after it had changed its sequences' recurrent state, so it cannot be tried again."""


class Runner(ABC):
    name: str
    kernels: Kernels[Any]
    length_cap: int | None = None  # in tokens; past it this runner would differ from transformers' forward
    decoder_start: int | None = None  # an encoder-decoder's first input
    short_rope_length: int | None = None  # as in `Capacity`, if this runner follows `Chunk.long_rope`

    @abstractmethod
    def forward(self, batch: Batch) -> Tensor:
        """Logits for `batch.logit_rows`."""

    @abstractmethod
    def cache_bytes(self) -> CacheBytes: ...

    @abstractmethod
    def set_threads(self, threads: int) -> None: ...

    def why_refused(self, chunk: Chunk) -> str | None:
        """Why `forward` would fail on it, where that is known beforehand."""
        return None

    def announce(self, sequence_id: int, prompt_length: int) -> None:  # noqa: B027 - a paged runner keeps nothing per sequence
        """A sequence is about to start."""

    def release(self, sequence_id: int) -> None:  # noqa: B027
        """Forget a sequence."""


class PagedRunner(Runner):
    """Keeps keys and values in the blocks that the scheduler hands out."""

    cache_layout: CacheLayout

    @abstractmethod
    def attach(self, cache: RunnerCache) -> None:
        """Use this cache from now on."""

    def allocate(self, size: CacheSize) -> RunnerCache:
        self.attach(cache := RunnerCache(self.kernels, self.cache_layout, size))
        return cache

    def cache_bytes(self) -> CacheBytes:
        sizes = [(shape.bytes(self.kernels.cache_dtype), window) for shape, window in self.cache_layout.attention]
        return CacheBytes(
            sum(size for size, _ in sizes),
            per_window_token=sum(size for size, window in sizes if window),
            per_state=sum(shape.elements * torch.float32.itemsize for shape in self.cache_layout.states),
        )

    def set_threads(self, threads: int) -> None:
        self.kernels.set_threads(threads)
        # Torch sees only small tensors, and its threads would spin on the kernels' cores.
        torch.set_num_threads(1)
