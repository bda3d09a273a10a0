"""RoPE's cosines and sines for the rows of a step."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..generation.sequence import Chunk
from ..metadata.rope import Rope

SHORTEST_TABLE = 1024


def frequencies(rope: Rope) -> Tensor:
    """In float32, since models are trained with its rounding."""
    pairs = len(rope.divisors)
    unscaled: Tensor = 1 / rope.base ** (torch.arange(pairs) / pairs)
    return unscaled / torch.tensor(rope.divisors)


class _Table:
    """The cosines and the sines of every position so far."""

    def __init__(self, rope: Rope, device: torch.device) -> None:
        self._frequencies, self._amplitude, self._length = frequencies(rope).to(device), rope.amplitude, 0

    def up_to(self, end: int) -> tuple[Tensor, Tensor]:
        if end > self._length:
            length = max(1 << (end - 1).bit_length(), SHORTEST_TABLE)
            angles = torch.arange(length, device=self._frequencies.device)[:, None] * self._frequencies
            self._values = angles.cos() * self._amplitude, angles.sin() * self._amplitude
            self._length = length  # Only now, since a step that runs out of memory is tried again.
        return self._values


class RotaryTables:
    def __init__(self, rope: Rope, max_rows: int, device: torch.device) -> None:
        self._short, self._long = _Table(rope, device), _Table(rope.when_long, device)
        self._axes, self._has_long = list(rope.axes), bool(rope.short_length)
        self.cos, self.sin = torch.zeros(2, max_rows, len(rope.divisors), device=device)

    def select(self, positions: Tensor, chunks: Sequence[Chunk]) -> None:
        end, row, parts = _end_of(chunks), 0, [(self._short, slice(len(positions)))]
        for chunk in chunks if self._has_long else ():
            if chunk.long_rope:
                parts.append((self._long, slice(row, row + len(chunk.tokens))))
            row += len(chunk.tokens)
        for table, rows in parts:
            for values, out in zip(table.up_to(end), (self.cos, self.sin), strict=True):
                torch.index_select(values, 0, positions[rows], out=out[rows])

    def select_by_axis(self, positions: Tensor, chunks: Sequence[Chunk]) -> None:
        """M-RoPE: `positions` are [rows, 3], and each pair of a head follows one of the three."""
        for values, out in zip(self._short.up_to(_end_of(chunks)), (self.cos, self.sin), strict=True):
            torch.gather(values, 0, positions[:, self._axes], out=out[: len(positions)])


def _end_of(chunks: Sequence[Chunk]) -> int:
    return max(chunk.start + len(chunk.tokens) for chunk in chunks)
