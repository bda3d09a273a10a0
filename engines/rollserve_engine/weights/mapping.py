"""Gives back the memory of weights that have been read."""

import ctypes
import mmap
import sys
from pathlib import Path

from torch import Tensor

from ..kernels.lazy_tensor import LazyTensor


def drop_pages(weight: Tensor) -> None:
    """A weight that is mapped from a file can be read again afterwards. Any other is lost.

    Freeing the tensor is not enough, since one mapping of the file lives as long as any tensor in it.
    """
    if sys.platform != "linux" or isinstance(weight, LazyTensor) or not (weight.is_cpu and weight.is_contiguous()):
        return
    start = weight.data_ptr() + -weight.data_ptr() % mmap.PAGESIZE
    length = (weight.data_ptr() + weight.nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
    if length > 0:
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_DONTNEED)


def mapped_addresses() -> list[range]:
    """Where files are mapped in this process. Empty where `drop_pages` does nothing."""
    maps = Path("/proc/self/maps")
    entries = [line.split() for line in maps.read_bytes().splitlines()] if maps.exists() else []
    return [range(*(int(end, 16) for end in entry[0].split(b"-"))) for entry in entries if entry[4] != b"0"]
