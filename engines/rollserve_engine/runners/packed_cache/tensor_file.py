"""One file of tensors, end to end, which every worker of a model maps and so shares."""

import contextlib
import mmap
import os
import warnings
from array import array
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from ...kernels.cpu.memory import CACHE_LINE, HUGE_PAGE

# The system gives a file huge pages only where it is written in whole ones.
WRITTEN_AT_ONCE = 8 * HUGE_PAGE
CHECKED_AT_ONCE = 128  # huge pages


class DamagedEntry(Exception):
    pass


def _checksums(data: Tensor) -> list[int]:
    """A sum is as fast as the memory, which no hash is."""
    return data.view(torch.int64).view(-1, HUGE_PAGE // 8).sum(1).tolist()


class TensorFileWriter:
    """It first places the tensors, so that the file's size is known before any of it is written."""

    def __init__(self) -> None:
        self._placed: list[tuple[int, Tensor]] = []
        self._end = 0

    @property
    def size(self) -> int:
        return self._end + -self._end % HUGE_PAGE

    def place(self, tensor: Tensor) -> int:
        """Returns its offset."""
        offset = self._end + -self._end % CACHE_LINE
        self._placed.append((offset, tensor.contiguous().view(-1).view(torch.uint8)))
        self._end = offset + tensor.nbytes
        return offset

    def write(self, file: Path, progress: Callable[[int], None]) -> "array[int]":
        """Returns the checksums."""
        buffer, checksums, waiting = bytearray(WRITTEN_AT_ONCE), array("q"), self._placed[::-1]
        staged = torch.frombuffer(buffer, dtype=torch.uint8)
        with file.open("wb") as out:
            for first in range(0, self.size, WRITTEN_AT_ONCE):
                end = min(first + WRITTEN_AT_ONCE, self.size)
                staged.zero_()
                while waiting and waiting[-1][0] < end:
                    offset, data = waiting.pop()
                    staged[offset - first :][: len(data)] = data[: end - offset]
                    if offset + len(data) > end:
                        waiting.append((end, data[end - offset :]))
                checksums.extend(_checksums(staged[: end - first]))
                out.write(memoryview(buffer)[: end - first])
                progress(end)
        return checksums


def map_checked(file: Path, checksums: "array[int]", progress: Callable[[int], None]) -> Tensor:
    """As bytes. Checking them also brings them into memory, where the first step would need them anyway."""
    with file.open("rb") as opened:
        if os.fstat(opened.fileno()).st_size != len(checksums) * HUGE_PAGE:
            raise DamagedEntry("its weights have the wrong size")
        region = mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ)
    with contextlib.suppress(AttributeError, OSError):
        region.madvise(mmap.MADV_HUGEPAGE)
    with warnings.catch_warnings(action="ignore"):  # that it is not writable
        data = torch.frombuffer(region, dtype=torch.uint8)
    for first in range(0, len(checksums), CHECKED_AT_ONCE):
        progress(first * HUGE_PAGE)
        part = data[first * HUGE_PAGE :][: CHECKED_AT_ONCE * HUGE_PAGE]
        if _checksums(part) != checksums[first : first + CHECKED_AT_ONCE].tolist():
            raise DamagedEntry("its weights do not match their checksums")
    return data
