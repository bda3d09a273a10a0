"""A step's plan as a list of numbers, which is how rank 0 gives it to the others."""

from collections.abc import Iterator, Sequence
from itertools import chain, islice

import torch

from ...generation.sequence import Chunk, SequenceImage, StateUpdate
from ...protocol.generate import PromptImage


def encode_step(chunks: Sequence[Chunk]) -> list[int]:
    numbers = []
    for chunk in chunks:
        numbers += [chunk.id, chunk.start, chunk.logit_count, chunk.adapter, chunk.long_rope, chunk.dropped_blocks]
        for listed in (chunk.tokens, chunk.blocks, chunk.window_blocks, [*chain.from_iterable(chunk.state_updates)]):
            numbers += [len(listed), *listed]
        numbers.append(len(chunk.images))
        for image in chunk.images:
            numbers += [image.bidirectional, image.source.columns, len(image.source.positions), *image.source.positions]
    return numbers


def _take_list(numbers: Iterator[int]) -> list[int]:
    return list(islice(numbers, next(numbers)))


def _take_image(numbers: Iterator[int]) -> SequenceImage:
    """Its features have no columns: rank 0 adds them to the sum of the embeddings."""
    bidirectional, columns, positions = next(numbers), next(numbers), _take_list(numbers)
    source = PromptImage("", b"", positions=positions, columns=columns)
    return SequenceImage(source, bool(bidirectional), torch.empty(len(positions), 0))


def decode_step(numbers: Sequence[int]) -> list[Chunk]:
    chunks, rest = [], iter(numbers)
    for id in rest:
        start, logit_count, adapter, long_rope, dropped = islice(rest, 5)
        tokens, blocks, window, states = (_take_list(rest) for _ in range(4))
        images = [_take_image(rest) for _ in range(next(rest))]
        updates = [StateUpdate(*states[first : first + 3]) for first in range(0, len(states), 3)]
        chunks.append(
            Chunk(id, tokens, start, blocks, logit_count, adapter, bool(long_rope), images, window, dropped, updates)
        )
    return chunks
