"""Loads a model from the packed cache, and fills the cache if it is not there. Any trouble with it costs only time."""

import gc
import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from ...generation.backend import Report
from ...kernels.cpu.jit.object_cache import OBJECT_CACHE
from ...kernels.cpu.jit.target import host_target
from ...metadata.families import READERS
from ...protocol.base import Message
from ...protocol.config import CacheDirectory, EngineConfig
from ...runners.fused import FusedRunner
from ...runners.packed_cache.stored_runner import Index, RunnerWriter, map_runner, probe, read_index
from ...runners.packed_cache.stored_tokenizer import StoredTokenizer, stored_form
from ...runners.packed_cache.tensor_file import DamagedEntry
from ...runners.tensor_parallel import TensorParallelGroup
from ...storage import packed
from ...storage.cache import CacheEntry
from ...storage.fingerprints import Stamp, fingerprint, software_digest
from .model import LoadedModel, ModelFiles, ModelInfo

log = logging.getLogger(__name__)

FirstLoad = Callable[[Report], LoadedModel]
PRIVATE, READABLE = 0o700, 0o755


class Stored(NamedTuple):
    """Beside the runner."""

    info: ModelInfo
    tokenizer: StoredTokenizer | None
    stamps: list[Stamp]
    messages: list[tuple[int, str]]  # what the first load logged, which holds for every later one


@contextmanager
def _logged() -> Iterator[list[tuple[int, str]]]:
    messages: list[tuple[int, str]] = []

    class Noting(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            messages.append((record.levelno, record.getMessage()))

    logging.getLogger("rollserve_engine").addHandler(handler := Noting())
    try:
        yield messages
    finally:
        logging.getLogger("rollserve_engine").removeHandler(handler)


@contextmanager
def _damage_logged(*, quietly: bool) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Damage may show in any way.
        if not quietly:
            log.warning("The weights are packed again, since their copy in the cache cannot be used: %s", error)


def cache_kernels(cache: CacheDirectory) -> None:
    target = host_target()
    with suppress(OSError):
        mode = READABLE if cache.is_shared else PRIVATE
        OBJECT_CACHE.folder = folder = packed.open_folder(
            Path(cache.path), "kernels", (software_digest(), target), mode
        )
        packed.describe_folder(folder, "rollserve", f"{target.cpu} kernels")


def may_be_cached(files: ModelFiles, config: EngineConfig) -> bool:
    """Whether it is likely to get the fused runner, with nothing between that and its packed weights."""
    if config.lora or config.runner not in ("auto", "fused") or not Path(config.model_path).exists():
        return False
    stated = files.stated_config
    return not stated or any(part.get("model_type") in READERS for part in (stated, stated.get("text_config") or {}))


class CachedLoad:
    """Each rank has an entry of its own. A load's checks need all of them, so either all map theirs or none does."""

    def __init__(
        self, files: ModelFiles, config: EngineConfig, max_rows: int, report: Report, tp_group: TensorParallelGroup
    ) -> None:
        self._files, self._config, self._max_rows, self._report, self._group = files, config, max_rows, report, tp_group

    def _open_entry(self, cache: CacheDirectory) -> None:
        config, model = self._config, Path(self._config.model_path).absolute()
        sources = [model, *([Path(config.adapter_path).absolute()] if config.adapter_path else [])]
        self._fingerprint = fingerprint(*sources)  # Before the files are read, so that a change meanwhile shows.
        options = config.dtype, config.int8, config.int4, config.int8_cache, config.trust_remote_code
        key = sources, options, config.rank, config.ranks, software_digest(), host_target()
        mode = READABLE if cache.is_shared else PRIVATE
        self._entry = CacheEntry(packed.open_folder(Path(cache.path), model.name, key, mode), self._report)

    def _works_on_all_ranks(self, action: Callable[[], object]) -> bool:
        try:
            action()
        except OSError as error:
            log.warning("The packed cache is not used, so every load packs the weights again: %s", error)
            return self._group.all_agree(False)
        return self._group.all_agree(True)

    def _lock(self, lock: ExitStack, rank: int) -> None:
        if rank == self._group.rank:
            lock.enter_context(self._entry.lock("waiting for another worker to pack the weights"))

    def run(self, cache: CacheDirectory, first_load: FirstLoad) -> LoadedModel:
        with ExitStack() as lock:
            if not self._works_on_all_ranks(partial(self._open_entry, cache)):
                return first_load(self._report)
            if mapped := self._map():
                return mapped
            # One rank after another, so that no two workers each hold a lock for which the other waits.
            if not all(self._works_on_all_ranks(partial(self._lock, lock, rank)) for rank in range(self._group.size)):
                return first_load(self._report)
            if mapped := self._map(quietly=True):
                return mapped
            with _logged() as messages:
                model = first_load(self._report_to_waiters)
            if not self._group.all_agree(self._store(model, messages, cache)):
                return model
            del model  # Its weights are freed before their copy is mapped, which other workers can share.
            gc.collect()
            return self._map(quietly=True) or first_load(self._report)

    def _report_to_waiters(self, message: Message) -> None:
        """Whoever waits for the lock takes a growing scratch folder for progress."""
        self._report(message)
        with suppress(OSError), (self._entry.scratch / "progress").open("ab") as file:
            file.write(b".")

    def _store(self, model: LoadedModel, messages: list[tuple[int, str]], cache: CacheDirectory) -> bool:
        if not isinstance(model.runner, FusedRunner):
            return False
        entry, writer = self._entry, RunnerWriter(model.runner)
        stored = Stored(model.info, stored_form(model.tokenizer), self._fingerprint.stamps, messages)
        try:
            entry.discard_versions()
            shard = f", rank {self._group.rank} of {self._group.size}" if self._group.size > 1 else ""
            packed.describe_folder(entry.folder, self._config.model_path, model.info.weights + shard)
            packed.make_room(entry.folder, writer.size, cache.max_bytes)
            # Its checksums show what a power cut has lost.
            entry.build(self._fingerprint.content, lambda into: writer.write(into, stored, self._report), sync=False)
        except OSError as error:
            log.warning("The packed weights are not cached, so every load packs them again: %s", error)
            return False
        return True

    def _map_files(self) -> tuple[Index, FusedRunner, Path, int] | None:
        if (folder := self._entry.find(self._fingerprint.content)) is None:
            return None
        index, threads = read_index(folder), self._config.threads
        if not all(map(Stamp.follows, self._fingerprint.stamps, index.extra.stamps)):
            return None
        torch.set_num_threads(threads)
        runner, size = map_runner(folder, index, threads, self._max_rows, self._group.collectives, self._report)
        return index, runner, folder, size

    def _map(self, *, quietly: bool = False) -> LoadedModel | None:
        config, found, is_sound = self._config, None, False
        with _damage_logged(quietly=quietly):
            found = self._map_files()
        if not (self._group.all_agree(found is not None) and found):
            return None
        index, runner, folder, size = found
        with _damage_logged(quietly=quietly):
            logits, width = probe(runner)
            if not (is_sound := logits == index.logits):
                raise DamagedEntry("its logits are not those that were stored")
        if not self._group.all_agree(is_sound):
            return None
        stored: Stored = index.extra
        for level, message in () if quietly else stored.messages:
            log.log(level, "%s", message)
        # A user's code may call any of the real tokenizer's methods.
        is_enough = stored.tokenizer and not (config.handling or config.backend_class)
        tokenizer = stored.tokenizer if is_enough else self._files.tokenizer
        return LoadedModel(stored.info, runner, tokenizer, None, None, str(folder), size, width, self._entry.leases)
