"""What the images of a step's sequences put in place of their tokens' embeddings and positions."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from ..generation.sequence import Chunk, SequenceImage


def image_rows(chunks: Sequence[Chunk]) -> tuple[list[int], list[Tensor]]:
    """The step's rows that stand for images, and their features in the same order."""
    rows, features = [], []
    for chunk, first_row in zip(chunks, accumulate((len(one.tokens) for one in chunks), initial=0), strict=False):
        for image in chunk.images:
            positions = image.source.positions
            first, end = bisect_left(positions, chunk.start), bisect_left(positions, chunk.start + len(chunk.tokens))
            if first < end:
                rows += [first_row + position - chunk.start for position in positions[first:end]]
                features.append(image.features[first:end])
    return rows, features


def _mrope_position(images: Sequence[SequenceImage], index: int) -> tuple[int, int, int]:
    """An image's tokens share a time and differ by row and column. The text goes on from its longer side."""
    skipped = 0
    for image in images:
        if index < image.start:
            break
        count, columns = len(image.source.positions), image.source.columns
        if index < image.end:
            time, (row, column) = image.start - skipped, divmod(index - image.start, columns)
            return time, time + row, time + column
        skipped += count - max(columns, count // columns)
    return index - skipped, index - skipped, index - skipped


def mrope_positions(chunks: Sequence[Chunk], device: torch.device) -> Tensor:
    """[rows, 3]: each token's time, row and column."""
    places = ((chunk, chunk.start + offset) for chunk in chunks for offset in range(len(chunk.tokens)))
    return torch.tensor([_mrope_position(chunk.images, index) for chunk, index in places], device=device)
