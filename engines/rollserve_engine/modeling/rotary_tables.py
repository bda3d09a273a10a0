"""RoPE's cosines and sines for the rows of a step."""

import torch
from torch import Tensor

from ..metadata.rope import Rope

SHORTEST_TABLE = 1024


def frequencies(rope: Rope) -> Tensor:
    """In float32, since models are trained with its rounding."""
    pairs = len(rope.divisors)
    unscaled: Tensor = 1 / rope.base ** (torch.arange(pairs) / pairs)
    return unscaled / torch.tensor(rope.divisors)


class RotaryTables:
    def __init__(self, rope: Rope, max_rows: int, device: torch.device) -> None:
        self._frequencies, self._amplitude = frequencies(rope).to(device), rope.amplitude
        self.cos, self.sin = torch.zeros(2, max_rows, len(self._frequencies), device=device)
        self._length = 0

    def select(self, positions: Tensor, end: int) -> None:
        """All of `positions` are below `end`."""
        if end > self._length:
            self._length = max(1 << (end - 1).bit_length(), SHORTEST_TABLE)
            angles = torch.arange(self._length, device=self.cos.device)[:, None] * self._frequencies
            self._tables = angles.cos() * self._amplitude, angles.sin() * self._amplitude
        for table, out in zip(self._tables, (self.cos, self.sin), strict=True):
            torch.index_select(table, 0, positions, out=out[: len(positions)])
