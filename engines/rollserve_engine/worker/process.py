"""Sets up the worker's process: its log, its children's lifetime, and its memory after the load."""

import ctypes
import gc
import io
import logging
import mmap
import os
import platform
import re
import sys
from pathlib import Path

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # glibc's names
MALLOC_THRESHOLD = 32 << 20
# A library's mapping that is as it is in the file, so that the system can bring any page of it back.
_UNCHANGED_LIBRARY = re.compile(
    rb"^(\w+)-(\w+) r-.p .*\.so[.\d]*\n(?:[A-Z].*\n)*?Anonymous: +0 kB\n(?:[A-Z].*\n)*?Swap: +0 kB$", re.MULTILINE
)


class LevelPrefixFormatter(logging.Formatter):
    """A worker's output is its log. The front end reads the level off the start of each line."""

    def format(self, record: logging.LogRecord) -> str:
        return "\n".join(f"{record.levelname} {line}" for line in super().format(record).splitlines())


class WarningStream(io.TextIOWrapper):
    """Logs what a user's code writes to standard error as warnings."""

    _mid_line = False

    def write(self, text: str) -> int:
        for line in io.StringIO(text, newline="\n"):
            super().write(line if self._mid_line else f"WARNING {line}")
            self._mid_line = not line.endswith("\n")
        return len(text)


def start_logging() -> None:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(LevelPrefixFormatter())
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    logging.getLogger("rollserve_engine").setLevel(logging.INFO)


def log_as_djl_does() -> None:
    logging.root.setLevel(logging.INFO)
    raw = io.FileIO(sys.stderr.fileno(), "w", closefd=False)
    sys.stderr = WarningStream(io.BufferedWriter(raw), "utf-8", "backslashreplace", line_buffering=True)


def guard_process_group() -> None:
    """No child outlives the worker, even if it is killed: a shell kills the group when the worker's pipe closes."""
    if os.getpgrp() != os.getpid():
        return
    reader, writer = os.pipe()
    held = [writer]

    def close_in_child() -> None:
        while held:
            os.close(held.pop())

    os.posix_spawn("/bin/sh", ["sh", "-c", "read line; kill -9 0"], {}, file_actions=[(os.POSIX_SPAWN_DUP2, reader, 0)])
    os.close(reader)
    os.register_at_fork(after_in_child=close_in_child)


def trim_memory() -> None:
    """Gives back what only the load needed."""
    gc.collect()
    gc.freeze()  # A full collection over all that transformers has imported would stall every stream.
    if platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    # A step's temporaries are the next one's too, and fresh pages would cost a fault each.
    libc.mallopt(M_MMAP_THRESHOLD, MALLOC_THRESHOLD)
    libc.mallopt(M_TRIM_THRESHOLD, MALLOC_THRESHOLD)
    release_unused_pages()


def release_unused_pages(*, libraries: bool = True) -> None:
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.malloc_trim(0)
        if libraries:
            _unmap_library_pages(libc)


def _unmap_library_pages(libc: ctypes.CDLL) -> None:
    """LLVM and transformers' forward pass have run 100 MB of code that no step needs."""
    try:
        mappings = Path("/proc/self/smaps").read_bytes()
    except OSError:
        return
    for first, last in _UNCHANGED_LIBRARY.findall(mappings):
        start, end = int(first, 16), int(last, 16)
        libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED)
