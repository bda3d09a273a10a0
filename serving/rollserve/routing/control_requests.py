"""Calls of a handler's `register_adapter` and its like. Every worker gets them, and a new one before any request."""

import asyncio
import logging
from collections.abc import Container
from dataclasses import dataclass

from rollserve_engine.protocol.invoke import Part, Reply

from ..errors import GenerationFailed, OutOfMemory, ServingError
from ..replicas.worker import Worker, WorkerState
from .invoker import Invocation, Invoker

log = logging.getLogger("rollserve.pool")


@dataclass(frozen=True)
class ControlRequest:
    properties: dict[str, str]
    parts: list[Part]

    def __str__(self) -> str:
        return f"{self.properties['handler']}() for {self.properties['name']!r}"


class ControlRequests:
    def __init__(self, invoker: Invoker, workers: list[Worker]) -> None:
        self.for_new_workers: dict[str, ControlRequest] = {}  # for the workers that are yet to be ready
        self._invoker, self._workers = invoker, workers
        self._replays: set[asyncio.Task[None]] = set()
        self.failed_replays: dict[str, ServingError] = {}  # by the adapter's name

    async def run_everywhere(self, control: ControlRequest) -> None:
        """On the workers that are ready. Raises the first failure, once all have answered."""
        calls = [self._send(control, worker) for worker in self._workers if worker.state is WorkerState.READY]
        for failure in [await self._failure(control, call) for call in calls]:
            if failure:
                raise failure

    def replay(self, worker: Worker) -> None:
        async def watch(control: ControlRequest, call: Invocation) -> None:
            if (failure := await self._failure(control, call)) and worker.state is WorkerState.READY:
                log.error("%s: %s", worker.name, failure)
                self.failed_replays[control.properties["name"]] = failure

        for control in self.for_new_workers.values():
            self._replays.add(task := asyncio.create_task(watch(control, self._send(control, worker))))
            task.add_done_callback(self._replays.discard)

    async def confirm_replays(self, optional: Container[str] = ()) -> None:
        """Raises if one of them has failed, unless its name is `optional`."""
        if self._replays:
            await asyncio.wait(self._replays)
        for name, failure in self.failed_replays.items():
            if name not in optional:
                raise failure

    def _send(self, control: ControlRequest, worker: Worker) -> Invocation:
        return self._invoker.submit_to(worker, control.properties, control.parts)

    async def _failure(self, control: ControlRequest, call: Invocation) -> ServingError | None:
        try:
            while await self._invoker.take(call):
                pass
        except ServingError as error:
            return error
        if isinstance(reply := call.head, Reply) and reply.status >= 400:
            return (OutOfMemory if reply.status == 507 else GenerationFailed)(f"{control} failed: {reply.error}")
        return None
