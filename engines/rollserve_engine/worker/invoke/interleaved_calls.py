"""Calls of the built-in handler, which take turns between forwards so that a long one does not hold up the rest."""

import threading
from collections.abc import Sequence

from ...protocol.config import EngineConfig, HandlerConfig
from ...protocol.invoke import Call, Invoke, Yielding
from ..channel import Channel
from .calls import SerialCalls


class TicketLock:
    """Threads get it in the order in which they asked, which `threading.Lock` does not promise."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._issued = self._serving = 0

    def acquire(self) -> None:
        with self._changed:
            ticket, self._issued = self._issued, self._issued + 1
            self._changed.wait_for(lambda: self._serving == ticket)

    def release(self) -> None:
        with self._changed:
            self._serving += 1
            self._changed.notify_all()


class InterleavedCalls(SerialCalls):
    """A call that arrives during a long one gets a thread, to keep its place in `generate()` or the like.

    Only the thread that holds the lock runs, so the model and the tokenizer are never used by two at once.
    """

    def __init__(self, channel: Channel, config: EngineConfig, handling: HandlerConfig) -> None:
        super().__init__(channel, config, handling)
        self._turn = TicketLock()
        self._yielding: set[int] = set()

    def _enqueue(self, invoke: Invoke) -> None:
        if self._yielding:
            threading.Thread(target=self._serve_to_end, args=[invoke.calls], name="call", daemon=True).start()
        else:
            super()._enqueue(invoke)

    def _serve_to_end(self, calls: list[Call]) -> None:
        self._turn.acquire()
        try:
            super()._serve_to_end(calls)
        finally:
            self._yielding.difference_update(call.id for call in calls)
            self._turn.release()

    def _yield_turn(self, call_ids: Sequence[int]) -> None:
        if call_ids[0] not in self._yielding:
            self._yielding.add(call_ids[0])
            self._send([Yielding(call_ids[0])])
        self._turn.release()
        self._turn.acquire()

    def _wait_for_reader(self, changed: threading.Event) -> None:
        self._turn.release()
        super()._wait_for_reader(changed)
        self._turn.acquire()
