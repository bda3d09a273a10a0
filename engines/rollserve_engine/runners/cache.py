"""All that a paged runner keeps of its sequences: keys and values, those of sliding windows, and recurrent state."""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from torch import Tensor

from ..generation.sequence import EMPTY_STATE, Chunk, StateUpdate
from ..kernels.interface import BLOCK_SIZE, AttentionConfig, CacheLayout, Kernels, Rows, Span


class CacheSize(NamedTuple):
    blocks: int
    window_blocks: int = 0  # With none, the layers that have a sliding window use the others' blocks.
    state_slots: int = 0


def _spans(chunks: Sequence[Chunk], *, of_window: bool) -> Iterator[Span]:
    """Attention depends only on distances, so a window's positions count from its first block."""
    for chunk in chunks:
        blocks = of_window and chunk.window_blocks
        origin, end = chunk.dropped_blocks * BLOCK_SIZE if blocks else 0, chunk.start + len(chunk.tokens)
        images = [image for image in chunk.images if image.bidirectional and chunk.start < image.end <= end]
        edges = [edge for image in images for edge in (max(image.start, chunk.start), image.end)]
        for index, (first, last) in enumerate(pairwise((chunk.start, *edges, end))):
            if first < last:
                yield Span(first - origin, last - first, blocks or chunk.blocks, bidirectional=index % 2 == 1)


def _state_updates(chunk: Chunk) -> Sequence[StateUpdate]:
    return chunk.state_updates or [StateUpdate(len(chunk.tokens), chunk.id if chunk.start else EMPTY_STATE, chunk.id)]


class RunnerCache:
    def __init__(self, kernels: Kernels[Any], layout: CacheLayout, size: CacheSize) -> None:
        slides = [bool(window and size.window_blocks) for _, window in layout.attention]
        self._places = [(own, slides[:layer].count(own)) for layer, own in enumerate(slides)]
        self.paged = {  # by whether it holds sliding windows
            kind: kernels.cache(
                [shape for (shape, _), own in zip(layout.attention, slides, strict=True) if own == kind],
                size.window_blocks if kind else size.blocks,
            )
            for kind in set(slides)
        }
        self.states = kernels.state_cache(layout.states, size.state_slots) if layout.states else None
        self._kinds: list[Any] = [self.paged.get(False), *filter(None, (self.paged.get(True), self.states))]

    def tensors(self, kind: int, block: int) -> list[Tensor]:
        """As `Backend.cached_tensors`."""
        return cache.tensors(block) if (cache := self._kinds[kind]) else []

    def begin_step(self, chunks: Sequence[Chunk]) -> None:
        for slides, cache in self.paged.items():
            cache.begin_step(list(_spans(chunks, of_window=slides)))
        if self.states:
            self.states.begin_step(list(map(_state_updates, chunks)))

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, out: Tensor, rule: AttentionConfig) -> list[Any]:
        slides, index = self._places[layer]
        return self.paged[slides].attend(index, q, k, v, out, rule)

    def record(self, run: Callable[[], None], rows: Rows, max_rows: int, max_sequences: int) -> Callable[[], None]:
        first, *others = self.paged.values()
        return first.record(run, rows, max_rows, max_sequences, others)
