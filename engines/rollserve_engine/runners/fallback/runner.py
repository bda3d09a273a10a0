"""Runs any transformers model with its own forward and its own cache.

A prompt is computed alone. Sequences that are past their prompts share one cache, padded on the left, and one forward.
That cache is rebuilt only when a sequence joins or leaves.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor

from ...generation.sequence import Chunk
from ...kernels.interface import Kernels
from ...metadata.architectures import padded_length_cap
from ..base import Batch, CacheBytes, Runner
from .padded_cache import CacheRow, bytes_in, stack, stack_tokens
from .padded_model import PaddedBatch, PaddedModel

# What a model's cache can be continued with: any number of tokens, one at a time, or nothing.
Continuation = Literal["chunks", "tokens", "nothing"]

FREE_PADDING = 4096  # tokens; a forward may hold this much padding, or as much as it has real tokens
# Padding may double a cache, and while it is rebuilt the old one still exists.
CACHE_OVERHEAD = 4


@dataclass(eq=False)
class CachedSequence:
    """Its tokens are kept, so that its part of a cache can always be computed again."""

    prompt_length: int  # for the encoder; 0 without one
    tokens: list[int] = field(default_factory=list)
    group: PaddedBatch | None = None
    slot: int = 0  # its row in the group

    @property
    def computed(self) -> int:
        return self.group.lengths[self.slot] if self.group else 0

    @property
    def decoder_length(self) -> int:
        """In an encoder-decoder, the start token takes the position of the prompt's last token."""
        return len(self.tokens) - max(self.prompt_length - 1, 0)


class FallbackRunner(Runner):
    name = "fallback"

    def __init__(self, model: Any, kernels: Kernels[Any], max_rows: int) -> None:
        self.kernels = kernels
        kernels.cache_dtype = kernels.dtype
        self.batches = False
        self.continuation: Continuation = "chunks"
        self._model, self._max_rows = PaddedModel(model, kernels.device), max_rows
        self.decoder_start = self._model.decoder_start
        self._padded_length_cap = padded_length_cap(model.config.get_text_config().to_dict())
        self._sequences: dict[int, CachedSequence] = {}

    def set_threads(self, threads: int) -> None:
        self.kernels.set_threads(threads)
        torch.set_num_threads(threads)

    def cache_bytes(self) -> CacheBytes:
        def size(length: int) -> int:
            group = self._model.begin([0] * length)
            self._model.advance(group, [[0] * length], 0, self.continuation != "nothing")
            return bytes_in(group)

        short, long = size(2), size(4)
        per_token = (long - short) // 2
        return CacheBytes(max(per_token * CACHE_OVERHEAD, 1), max(short - 2 * per_token, 0) * 2)

    def announce(self, sequence_id: int, prompt_length: int) -> None:
        self._sequences[sequence_id] = CachedSequence(0 if self.decoder_start is None else prompt_length)

    def release(self, sequence_id: int) -> None:
        self._sequences.pop(sequence_id, None)

    def forward(self, batch: Batch) -> Tensor:
        logits = self.compute(batch.chunks)
        for chunk, rows in zip(batch.chunks, logits, strict=True):
            if rows is not None and self._sequences[chunk.id].decoder_length == 1:
                self._model.force_first_token(rows)
        wanted = [rows for rows in logits if rows is not None]
        return torch.cat(wanted) if wanted else torch.empty(0, 0)

    def compute(self, chunks: Sequence[Chunk]) -> list[Tensor | None]:
        """The model's own logits for each chunk that wants any."""
        logits: dict[CachedSequence, Tensor | None] = {}
        sequences, running = [self._sequences[chunk.id] for chunk in chunks], []
        for chunk, sequence in zip(chunks, sequences, strict=True):
            del sequence.tokens[chunk.start :]
            if sequence.computed > sequence.decoder_length:  # A step that failed is being tried again.
                sequence.group = None
            sequence.tokens += chunk.tokens
            if self.batches and chunk.logit_count == 1 and 0 < sequence.computed == sequence.decoder_length - 1:
                running.append(sequence)
                continue
            with _dropping_cache_on_failure([sequence]):
                logits[sequence] = self._run_alone(sequence, chunk.logit_count)
        for members in self._partition(running):
            with _dropping_cache_on_failure(members):
                group = _join(members)
                rows = self._model.advance(group, [sequence.tokens[-1:] for sequence in members], 1, True)
            logits.update(zip(members, rows, strict=True))
        return [logits[sequence] for sequence in sequences]

    def _run_alone(self, sequence: CachedSequence, logit_count: int) -> Tensor | None:
        if logit_count > max(sequence.decoder_length, 0):
            raise ValueError("an encoder-decoder does not predict its prompt, so it cannot score it")
        pending = sequence.decoder_length - sequence.computed
        if self.continuation == "nothing" or (self.continuation == "tokens" and pending > 1):
            sequence.group = None
        # What cannot be computed in pieces waits for its last piece.
        if sequence.decoder_length < 1 or not (logit_count or self.continuation == "chunks"):
            return None
        if sequence.group is None:
            sequence.group, sequence.slot = self._model.begin(sequence.tokens[: sequence.prompt_length]), 0
        group = sequence.group if len(sequence.group.lengths) == 1 else _join([sequence])
        start = [] if self.decoder_start is None else [self.decoder_start]
        tokens = [*start, *sequence.tokens[sequence.prompt_length :]][sequence.computed :]
        while self.continuation == "chunks" and len(tokens) >= 2 * self._max_rows:
            self._model.advance(group, [tokens[: self._max_rows]], 0, True)
            del tokens[: self._max_rows]
        logits = self._model.advance(group, [tokens], logit_count, self.continuation != "nothing")
        return logits[0] if logit_count else None

    def _partition(self, sequences: Sequence[CachedSequence]) -> list[list[CachedSequence]]:
        """One forward for all, unless a few long sequences would have many short ones padded to their length."""
        if sequences and self._may_share(sequences):
            return [list(sequences)]
        parts: list[list[CachedSequence]] = []
        for sequence in sorted(sequences, key=lambda sequence: -len(sequence.tokens)):
            if parts and self._may_share([*parts[-1], sequence]):
                parts[-1].append(sequence)
            else:
                parts.append([sequence])
        return parts

    def _may_share(self, sequences: Sequence[CachedSequence]) -> bool:
        width = max(sequence.decoder_length for sequence in sequences)
        area = len(sequences) * (width + max(sequence.prompt_length for sequence in sequences))
        tokens = sum(sequence.decoder_length + sequence.prompt_length for sequence in sequences)
        return area - tokens <= max(tokens, FREE_PADDING) and width <= (self._padded_length_cap or width)


@contextmanager
def _dropping_cache_on_failure(sequences: Sequence[CachedSequence]) -> Iterator[None]:
    """A forward that fails leaves its cache half written."""
    try:
        yield
    except Exception:
        for sequence in sequences:
            sequence.group = None
        raise


def _join(sequences: list[CachedSequence]) -> PaddedBatch:
    """One group of exactly these sequences, which are put in its order. Their old groups are not written to."""
    groups = [sequence.group for sequence in sequences if sequence.group]
    first = groups[0]
    if first.stacked and groups == [first] * len(first.lengths):
        sequences.sort(key=lambda sequence: sequence.slot)
        return first
    sources = [(group, sequence.slot) for group, sequence in zip(groups, sequences, strict=True)]
    joined = PaddedBatch(
        [group.lengths[slot] for group, slot in sources],
        [group.encoded_lengths[slot] for group, slot in sources],
        stacked=True,
    )
    joined.cache = stack(
        [CacheRow(old.cache, slot, old.lengths[slot]) for old, slot in sources], joined.encoded_lengths
    )
    if first.encoded is not None:
        joined.encoded = stack_tokens([CacheRow(old.encoded, slot, old.encoded_lengths[slot]) for old, slot in sources])
    for slot, sequence in enumerate(sequences):
        sequence.group, sequence.slot = joined, slot
    return joined
