"""Copies the prefix cache's blocks to disk and back, on side threads."""

import logging
import time
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..storage.prefixes import PrefixStore
from .backend import Backend
from .scheduling.scheduler import Scheduler
from .sequence import BlockRead, Sequence

log = logging.getLogger(__name__)

MIN_TOKENS = 128  # A shorter text is computed about as soon as it is read.
MAX_QUEUED = 256  # sequences. Beyond that the disk is too slow, and some are not saved.
MAX_WAIT = 0.02  # seconds: an idle step loop also has messages to take


class BlockWrite(NamedTuple):
    place: int  # among the blocks of its sequence
    kind: int
    block: int
    content_hash: bytes
    evictions: int  # of that block so far


def _bytes_of(tensor: Tensor) -> memoryview:
    return tensor.view(-1).view(torch.uint8).numpy().data


class DiskPrefixes:
    def __init__(self, store: PrefixStore, backend: Backend, scheduler: Scheduler) -> None:
        self._store, self._backend = store, backend
        self._pools = [cache.pool for cache in scheduler.caches]
        for kind, pool in enumerate(self._pools):
            pool.is_on_disk = partial(self._has, kind)
        self._reader, self._writer = ThreadPoolExecutor(2, "prefix reader"), ThreadPoolExecutor(1, "prefix writer")
        self._reads: dict[Sequence, Future[bool]] = {}
        self.writes: list[Future[None]] = []
        self._has_warned = False

    def _has(self, kind: int, content_hash: bytes) -> bool:
        return self._store.has(self._store.file_of(kind, content_hash))

    def start_read(self, sequence: Sequence) -> None:
        self._reads[sequence] = self._reader.submit(self._read, sequence.reads)

    @torch.inference_mode()
    def _read(self, reads: list[BlockRead]) -> bool:
        for kind, block, content_hash in reads:
            tensors = self._backend.cached_tensors(kind, block)
            on_host = [one if one.is_cpu else torch.empty_like(one, device="cpu") for one in tensors]
            if not self._store.read(self._store.file_of(kind, content_hash), list(map(_bytes_of, on_host))):
                return False
            for tensor, read in zip(tensors, on_host, strict=True):
                tensor.copy_(read)
        return True

    def finished_reads(self, *, idle: bool) -> Iterator[tuple[Sequence, bool]]:
        """Each with whether all its blocks were there, and whole."""
        if self._reads:
            done = wait(self._reads.values(), MAX_WAIT if idle else 0, FIRST_COMPLETED).done
            for sequence in [sequence for sequence, read in self._reads.items() if read in done]:
                yield sequence, self._reads.pop(sequence).result()

    def save(self, sequence: Sequence) -> None:
        """An adapter's id lasts only as long as the server, so its blocks would be taken for another's."""
        self.writes = [write for write in self.writes if not write.done()]
        if sequence.adapter or sequence.computed < MIN_TOKENS or len(self.writes) >= MAX_QUEUED:
            return
        writes = [
            BlockWrite(index, kind, block, content_hash, pool.evictions_of[block])
            for index, content_hash in enumerate(sequence.block_hashes)
            for kind, pool in enumerate(self._pools)
            if (block := pool.block_of(content_hash)) is not None
        ]
        self.writes.append(self._writer.submit(self._write, writes))

    @torch.inference_mode()
    def _write(self, writes: list[BlockWrite]) -> None:
        """It holds no block, so that it can never keep one from a step. It checks afterwards that none was reused."""
        now = time.time_ns()
        files = [(one, self._store.file_of(one.kind, one.content_hash), now - one.place * 1000) for one in writes]
        try:
            # A prefix is evicted from its end, since what remains is then still of use.
            for write, file, used in [entry for entry in files if not self._store.touch(*entry[1:])]:
                copies = [one.to("cpu", copy=True) for one in self._backend.cached_tensors(write.kind, write.block)]
                if self._pools[write.kind].evictions_of[write.block] == write.evictions:
                    self._store.write(file, list(map(_bytes_of, copies)), used)
        except OSError as error:
            if not self._has_warned:
                log.warning("Prefixes are not saved in prefix_cache_dir: %s", error)
            self._has_warned = True
