"""The LoRA adapters that a worker has in memory. A job waits here while its adapter is read."""

import logging
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any

from ..generation.backend import LoadError
from ..generation.engine import Engine
from ..protocol.base import Message
from ..protocol.control import AdapterTable
from ..protocol.generate import Failed, Generate
from ..protocol.sampling_params import LoraRequest
from .pending_jobs import Deliver, Jobs, PendingJobs, Send

log = logging.getLogger(__name__)


class AdapterCache(PendingJobs):
    def __init__(self, engine: Engine, max_adapters: int | None, post: Deliver, apply: Deliver, send: Send) -> None:
        super().__init__(ThreadPoolExecutor(1, "adapters"), post, apply, send)
        self._engine, self._max_adapters = engine, max_adapters
        self._adapters = engine.backend.adapters
        self._held = self._adapters.held if self._adapters else {}  # the least recently used first
        self._table = AdapterTable([], [], [])
        self._unreadable: set[int] = set()
        if not self._adapters:
            log.warning("option.enable_lora: every adapter will be refused: %s", engine.backend.why_no_adapters)

    def take(self, message: Message) -> bool:
        match message:
            case Generate() if adapter := message.parameters.adapter:
                if adapter.id in self._held:
                    self._held[adapter.id] = self._held.pop(adapter.id)
                    return False
                self._load(adapter, {message.id: message})
            case AdapterTable():
                self._table = message
            case _:
                return super().take(message)
        self.evict_and_preload()
        return True

    def evict_and_preload(self) -> None:
        """Evict what is unregistered or beyond the limit, unless a job uses it; then preload, one at a time."""
        registered, pinned = set(self._table.registered), set(self._table.pinned)
        used = {job.sequence.adapter for job in self._engine.jobs.values()}
        limit = self._max_adapters or len(registered) + len(used)
        for id in sorted(self._held, key=registered.__contains__):
            if id not in used and id not in pinned and (id not in registered or len(self._held) > limit):
                del self._held[id]
        for adapter in () if self._waiting else self._table.preloaded:
            missing = adapter.id not in self._held and adapter.id not in self._unreadable
            if missing and (adapter.id in pinned or len(self._held) < limit):
                self._load(adapter, {})
                break

    def _load(self, adapter: LoraRequest, jobs: Jobs) -> None:
        self._prepare(adapter.id, jobs, partial(self._read, adapter), partial(self._finish, adapter))

    def _read(self, adapter: LoraRequest) -> Any:
        if not self._adapters:
            raise LoadError(self._engine.backend.why_no_adapters)
        try:
            return self._adapters.read(adapter)
        except LoadError:
            raise
        except Exception as error:
            log.exception("Reading the adapter %r failed", adapter.name)
            raise LoadError(f"{type(error).__name__}: {error}") from error

    def _finish(self, adapter: LoraRequest, outcome: Future[Any], jobs: Jobs) -> None:
        if error := outcome.exception():
            self._unreadable.add(adapter.id)
            reason = f"the adapter {adapter.name!r} cannot be served: {error}"
            if not jobs:
                log.error("Preloading failed: %s", reason)
            self._send([Failed(id, reason) for id in jobs])
        else:
            self._held[adapter.id] = outcome.result()
            for job in jobs.values():
                self._apply(job)
        self.evict_and_preload()
