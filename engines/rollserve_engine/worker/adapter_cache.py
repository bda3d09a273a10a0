"""Which adapters a worker has in memory. A job whose adapter is not there waits here, and the steps go on."""

import logging
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from ..generation.backend import LoadError
from ..generation.engine import Engine
from ..protocol.base import Message
from ..protocol.control import AdapterTable
from ..protocol.generate import Cancel, Failed, Generate
from ..protocol.sampling_params import LoraRequest

log = logging.getLogger(__name__)


@dataclass
class AdapterRead(Message):
    """From the reading thread to the step loop."""

    adapter: LoraRequest
    outcome: Future[Any]


class AdapterCache:
    """Only the step loop calls it. `post` reaches that loop from another thread; `apply` is what it does next."""

    def __init__(
        self,
        engine: Engine,
        most: int | None,
        post: Callable[[Message], None],
        apply: Callable[[Message], None],
        send: Callable[[Sequence[Message]], None],
    ) -> None:
        self._engine, self._most, self._post, self._apply, self._send = engine, most, post, apply, send
        self._adapters = engine.backend.adapters
        self._held = self._adapters.held if self._adapters else {}  # the longest unused first
        self._table = AdapterTable([], [], [])
        self._waiting: dict[int, dict[int, Generate]] = {}  # by the adapter being read, then by job
        self._unreadable: set[int] = set()
        self._reader = ThreadPoolExecutor(1, "adapters")
        if not self._adapters:
            log.warning("option.enable_lora: every adapter will be refused: %s", engine.backend.why_no_adapters)

    def take(self, message: Message) -> bool:
        """False if the message is for the batcher."""
        match message:
            case Generate() if adapter := message.parameters.adapter:
                if adapter.id in self._held:
                    self._held[adapter.id] = self._held.pop(adapter.id)
                    return False
                self._start_reading(adapter)[message.id] = message
            case Cancel():
                return any(jobs.pop(message.id, None) for jobs in self._waiting.values())
            case AdapterRead():
                self._finish_reading(message.adapter, message.outcome)
            case AdapterTable():
                self._table = message
            case _:
                return False
        self.tidy()
        return True

    def tidy(self) -> None:
        """Drop what is unregistered or beyond the limit, unless a job uses it; then preload, one at a time."""
        registered, pinned = set(self._table.registered), set(self._table.pinned)
        used = {job.sequence.adapter for job in self._engine.jobs.values()}
        most = self._most or len(registered) + len(used)
        for id in sorted(self._held, key=registered.__contains__):
            if id not in used and id not in pinned and (id not in registered or len(self._held) > most):
                del self._held[id]
        for adapter in () if self._waiting else self._table.preloaded:
            missing = adapter.id not in self._held and adapter.id not in self._unreadable
            if missing and (adapter.id in pinned or len(self._held) < most):
                self._start_reading(adapter)
                break

    def _start_reading(self, adapter: LoraRequest) -> dict[int, Generate]:
        if adapter.id not in self._waiting:
            self._waiting[adapter.id] = {}
            reading = self._reader.submit(self._read, adapter)
            reading.add_done_callback(lambda outcome: self._post(AdapterRead(adapter, outcome)))
        return self._waiting[adapter.id]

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

    def _finish_reading(self, adapter: LoraRequest, outcome: Future[Any]) -> None:
        jobs = self._waiting.pop(adapter.id)
        if error := outcome.exception():
            self._unreadable.add(adapter.id)
            reason = f"the adapter {adapter.name!r} cannot be served: {error}"
            if not jobs:
                log.error("Preloading failed: %s", reason)
            self._send([Failed(id, reason) for id in jobs])
            return
        self._held[adapter.id] = outcome.result()
        for job in jobs.values():
            self._apply(job)
