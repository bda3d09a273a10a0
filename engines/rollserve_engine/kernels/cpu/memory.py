"""Memory straight from the system: it costs nothing until it is written, and asks for huge pages."""

import contextlib
import math
import mmap
from collections.abc import Hashable
from weakref import WeakValueDictionary

import torch
from torch import Tensor

HUGE_PAGE = 2 << 20
ARENA_BYTES = 64 << 20
CACHE_LINE = 64

_scratch: WeakValueDictionary[Hashable, Tensor] = WeakValueDictionary()


def reserve(size: int) -> Tensor:
    """`size` zero bytes, starting on a huge-page boundary."""
    region = mmap.mmap(-1, size + HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    # A step streams all the weights; with small pages much of that time goes to address translation.
    with contextlib.suppress(AttributeError, OSError):
        region.madvise(mmap.MADV_HUGEPAGE)
    data = torch.frombuffer(region, dtype=torch.uint8)
    start = -data.data_ptr() % HUGE_PAGE
    return data[start : start + size]


def shared_scratch(use: Hashable, *shape: int) -> Tensor:
    """Operations never run at once, so those with the same `use` share their scratch."""
    if (scratch := _scratch.get((use, shape))) is None:
        scratch = _scratch[use, shape] = torch.zeros(shape)
    return scratch


class Arena:
    """Lays tensors end to end, so that small ones share huge pages and a step reads memory in order."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def zeros(self, *shape: int, dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        padded = size + -size % CACHE_LINE
        if padded > len(self._free):
            self._free = reserve(max(padded, ARENA_BYTES))
        taken, self._free = self._free[:size], self._free[padded:]
        return taken.view(dtype).view(shape)
