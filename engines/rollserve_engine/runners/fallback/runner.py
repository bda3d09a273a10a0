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

FREE_PADDING = 4096  # tokens; beyond this a forward may hold no more padding than tokens
# Padding may double a cache, and while it is rebuilt the old one still exists.
OVERHEAD = 4


@dataclass(eq=False)
class CachedSequence:
    """A sequence. Its tokens are kept, so that its part of a cache can always be computed again."""

    prompt_length: int  # for the encoder; 0 without one
    tokens: list[int] = field(default_factory=list)
    group: PaddedBatch | None = None
    place: int = 0

    @property
    def computed(self) -> int:
        return self.group.lengths[self.place] if self.group else 0

    @property
    def decoder_length(self) -> int:
        """The decoder's start token stands where the prompt's last token does."""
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
        self._streams: dict[int, CachedSequence] = {}

    def set_threads(self, threads: int) -> None:
        self.kernels.set_threads(threads)
        torch.set_num_threads(threads)

    def footprint(self) -> CacheBytes:
        def size(length: int) -> int:
            group = self._model.begin([0] * length)
            self._model.advance(group, [[0] * length], 0, self.continuation != "nothing")
            return bytes_in(group)

        short, long = size(2), size(4)
        per_token = (long - short) // 2
        return CacheBytes(max(per_token * OVERHEAD, 1), max(short - 2 * per_token, 0) * 2)

    def announce(self, sequence_id: int, prompt_length: int) -> None:
        self._streams[sequence_id] = CachedSequence(0 if self.decoder_start is None else prompt_length)

    def release(self, sequence_id: int) -> None:
        self._streams.pop(sequence_id, None)

    def forward(self, batch: Batch) -> Tensor:
        logits = self.compute(batch.chunks)
        for chunk, rows in zip(batch.chunks, logits, strict=True):
            if rows is not None and self._streams[chunk.id].decoder_length == 1:
                self._model.force_first_token(rows)
        wanted = [rows for rows in logits if rows is not None]
        return torch.cat(wanted) if wanted else torch.empty(0, 0)

    def compute(self, chunks: Sequence[Chunk]) -> list[Tensor | None]:
        """The model's own logits for each chunk that wants any."""
        logits: dict[CachedSequence, Tensor | None] = {}
        streams, running = [self._streams[chunk.id] for chunk in chunks], []
        for chunk, stream in zip(chunks, streams, strict=True):
            del stream.tokens[chunk.start :]
            if stream.computed > stream.decoder_length:  # A step that failed is being tried again.
                stream.group = None
            stream.tokens += chunk.tokens
            if self.batches and chunk.logit_count == 1 and 0 < stream.computed == stream.decoder_length - 1:
                running.append(stream)
                continue
            with _forgetting_on_failure([stream]):
                logits[stream] = self._run_alone(stream, chunk.logit_count)
        for members in self._partition(running):
            with _forgetting_on_failure(members):
                group = _joined(members)
                rows = self._model.advance(group, [stream.tokens[-1:] for stream in members], 1, True)
            logits.update(zip(members, rows, strict=True))
        return [logits[stream] for stream in streams]

    def _run_alone(self, stream: CachedSequence, logit_count: int) -> Tensor | None:
        if logit_count > max(stream.decoder_length, 0):
            raise ValueError("an encoder-decoder does not predict its prompt, so it cannot score it")
        pending = stream.decoder_length - stream.computed
        if self.continuation == "nothing" or (self.continuation == "tokens" and pending > 1):
            stream.group = None
        # What cannot be computed in pieces waits for its last piece.
        if stream.decoder_length < 1 or not (logit_count or self.continuation == "chunks"):
            return None
        if stream.group is None:
            stream.group, stream.place = self._model.begin(stream.tokens[: stream.prompt_length]), 0
        group = stream.group if len(stream.group.lengths) == 1 else _joined([stream])
        start = [] if self.decoder_start is None else [self.decoder_start]
        tokens = [*start, *stream.tokens[stream.prompt_length :]][stream.computed :]
        while self.continuation == "chunks" and len(tokens) >= 2 * self._max_rows:
            self._model.advance(group, [tokens[: self._max_rows]], 0, True)
            del tokens[: self._max_rows]
        logits = self._model.advance(group, [tokens], logit_count, self.continuation != "nothing")
        return logits[0] if logit_count else None

    def _partition(self, streams: Sequence[CachedSequence]) -> list[list[CachedSequence]]:
        """One forward for all, unless a few long sequences would have many short ones padded to their length."""
        if streams and self._may_share(streams):
            return [list(streams)]
        parts: list[list[CachedSequence]] = []
        for stream in sorted(streams, key=lambda stream: -len(stream.tokens)):
            if parts and self._may_share([*parts[-1], stream]):
                parts[-1].append(stream)
            else:
                parts.append([stream])
        return parts

    def _may_share(self, streams: Sequence[CachedSequence]) -> bool:
        width = max(stream.decoder_length for stream in streams)
        area = len(streams) * (width + max(stream.prompt_length for stream in streams))
        tokens = sum(stream.decoder_length + stream.prompt_length for stream in streams)
        return area - tokens <= max(tokens, FREE_PADDING) and width <= (self._padded_length_cap or width)


@contextmanager
def _forgetting_on_failure(streams: Sequence[CachedSequence]) -> Iterator[None]:
    """A forward that fails leaves its cache half written."""
    try:
        yield
    except Exception:
        for stream in streams:
            stream.group = None
        raise


def _joined(streams: list[CachedSequence]) -> PaddedBatch:
    """The group of exactly these, and `streams` in its order. A group that one has left is never written to again."""
    groups = [stream.group for stream in streams if stream.group]
    first = groups[0]
    if first.stacked and groups == [first] * len(first.lengths):
        streams.sort(key=lambda stream: stream.place)
        return first
    places = [(group, stream.place) for group, stream in zip(groups, streams, strict=True)]
    joined = PaddedBatch(
        [group.lengths[place] for group, place in places],
        [group.encoded_lengths[place] for group, place in places],
        stacked=True,
    )
    joined.cache = stack(
        [CacheRow(old.cache, place, old.lengths[place]) for old, place in places], joined.encoded_lengths
    )
    if first.encoded is not None:
        joined.encoded = stack_tokens(
            [CacheRow(old.encoded, place, old.encoded_lengths[place]) for old, place in places]
        )
    for place, stream in enumerate(streams):
        stream.group, stream.place = joined, place
    return joined
