"""Keeps a worker from holding on to memory that only its load needed."""

import ctypes
import gc
import mmap
import platform
import re
from pathlib import Path

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # glibc's names
KEPT_FOR_STEPS = 32 << 20
# A library's mapping that is as it is in the file, so that the system can bring any page of it back.
_UNCHANGED_LIBRARY = re.compile(
    rb"^(\w+)-(\w+) r-.p .*\.so[.\d]*\n(?:[A-Z].*\n)*?Anonymous: +0 kB\n(?:[A-Z].*\n)*?Swap: +0 kB$", re.MULTILINE
)


def settle() -> None:
    gc.collect()
    gc.freeze()  # A full collection over all that transformers has imported would stall every stream.
    if platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    libc.malloc_trim(0)
    # A step's temporaries are the next one's too, and fresh pages would cost a fault each.
    libc.mallopt(M_MMAP_THRESHOLD, KEPT_FOR_STEPS)
    libc.mallopt(M_TRIM_THRESHOLD, KEPT_FOR_STEPS)
    _unmap_library_pages(libc)


def _unmap_library_pages(libc: ctypes.CDLL) -> None:
    """The compiler and the stock forward have run 100 MB of code that no step needs."""
    try:
        mappings = Path("/proc/self/smaps").read_bytes()
    except OSError:
        return
    for first, last in _UNCHANGED_LIBRARY.findall(mappings):
        start, end = int(first, 16), int(last, 16)
        libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED)
