"""Gives back the memory of weights that have been read."""

import ctypes
import mmap
import sys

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
