"""Calls that every worker's handler must get, and each new worker's before any request: its adapter functions."""

import asyncio
import logging
from dataclasses import dataclass

from rollserve_engine.protocol.messages import Part, Reply

from ..errors import GenerationFailed, OutOfMemory, ServingError
from ..replicas.worker import State, Worker
from .invoker import Invocation, Invoker

log = logging.getLogger("rollserve.pool")


@dataclass(frozen=True)
class Errand:
    properties: dict[str, str]
    parts: list[Part]

    def __str__(self) -> str:
        return f"{self.properties['handler']}() for {self.properties['name']!r}"


class Errands:
    def __init__(self, invoker: Invoker, workers: list[Worker]) -> None:
        self.standing: dict[str, Errand] = {}  # for the workers that are yet to be ready
        self._invoker, self._workers = invoker, workers
        self._replays: set[asyncio.Task[None]] = set()
        self._failed_replay: ServingError | None = None

    async def run_everywhere(self, errand: Errand) -> None:
        """On the workers that are ready. Raises the first failure, once all have answered."""
        calls = [self._send(errand, worker) for worker in self._workers if worker.state is State.READY]
        for failure in [await self._failure(errand, call) for call in calls]:
            if failure:
                raise failure

    def replay(self, worker: Worker) -> None:
        async def watch(errand: Errand, call: Invocation) -> None:
            if (failure := await self._failure(errand, call)) and worker.state is State.READY:
                log.error("%s: %s", worker.name, failure)
                self._failed_replay = failure

        for errand in self.standing.values():
            self._replays.add(task := asyncio.create_task(watch(errand, self._send(errand, worker))))
            task.add_done_callback(self._replays.discard)

    async def confirm_replays(self) -> None:
        """Raises if one of them has failed."""
        if self._replays:
            await asyncio.wait(self._replays)
        if self._failed_replay:
            raise self._failed_replay

    def _send(self, errand: Errand, worker: Worker) -> Invocation:
        return self._invoker.submit_to(worker, errand.properties, errand.parts)

    async def _failure(self, errand: Errand, call: Invocation) -> ServingError | None:
        try:
            while await self._invoker.take(call):
                pass
        except ServingError as error:
            return error
        if isinstance(reply := call.head, Reply) and reply.status >= 400:
            return (OutOfMemory if reply.status == 507 else GenerationFailed)(f"{errand} failed: {reply.error}")
        return None
