"""A model's workers. One step, `_reconcile`, moves them toward what the settings and the queue call for."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple, Protocol

from rollserve_engine.protocol.base import Message
from rollserve_engine.protocol.control import AdapterTable, Ready, Status

from ..config.settings.model import ModelSettings
from ..errors import LoadFailed, OutOfMemory, ServingError, Shortage, Unavailable
from ..metrics import ModelMetrics
from ..planning.placement import Device, WorkerGroup
from ..planning.spec import ModelSpec
from .launcher import Launcher
from .scaling import Backoff, WorkerLoad, plan_changes
from .worker import Worker, WorkerListener, WorkerState

log = logging.getLogger("rollserve.pool")

TICK = 0.25  # for what only time changes: idleness and back-off
SHORTAGE_DELAY = 2.0  # between tries to replace a worker while the machine cannot afford one
FAULTS_KEPT = 5


class Fault(NamedTuple):
    time: float  # since the epoch
    cause: str


class RequestQueue(WorkerListener, Protocol):
    """The requests that a pool's workers serve. `routing.router.Router` implements it."""

    @property
    def waiting(self) -> int:
        """Prompts and calls for which no worker has room."""

    @property
    def slots(self) -> int:
        """How many of them one worker takes."""

    @property
    def open_requests(self) -> int: ...

    @property
    def drained(self) -> bool: ...

    def dispatch(self) -> None: ...

    def pause_timers(self, paused: bool) -> None:
        """The time that a worker takes to load does not count toward `queue_timeout`."""

    def end_all(self, error: ServingError) -> None: ...


class Pool:
    def __init__(
        self,
        name: str,
        settings: ModelSettings,
        groups: list[WorkerGroup],
        launcher: Launcher,
        metrics: ModelMetrics,
        queue: RequestQueue,
        *,
        never_give_up: bool = False,
        may_never_fit: bool = False,
        gave_up: Callable[[], object] = lambda: None,
    ) -> None:
        """`may_never_fit`: with no minimum of workers, lack of memory refuses its requests and not the model."""
        self._may_never_fit = may_never_fit
        self.name, self.settings, self.groups = name, settings, groups
        self.workers: list[Worker] = []
        self.failure: ServingError | None = None
        self.closed: ServingError | None = None  # why no more requests are admitted
        self.faults: deque[Fault] = deque(maxlen=FAULTS_KEPT)  # why workers ended, or could not start
        self._loss: str | None = None  # how a worker was lost, while none has become ready since
        self._shortage: ServingError | None = None  # what the latest start lacked, until one gets all its processes
        self.last_ready: Ready | None = None  # It still describes a model that sleeps.
        self._queue = queue
        self._adapters: AdapterTable | None = None
        self._wanting_a_worker = 0
        self._launcher, self._budget, self._metrics = launcher, launcher.budget, metrics
        self._never_give_up, self._gave_up = never_give_up, gave_up
        self._failures = Backoff(settings.retry_reset_time)
        self.planned: ModelSpec | None = None
        self._spec: ModelSpec | None = None  # Workers start once it is set.
        self._has_served = False
        self._start_error: ServingError | None = None
        self.stopped = False
        self._reconcile_due = False
        self._tick: asyncio.TimerHandle | None = None
        self._change = asyncio.Event()
        launcher.budget.tenants.append(self)

    def ready_count(self, device: Device | None = None) -> int:
        return sum(worker.state is WorkerState.READY and device in (None, worker.device) for worker in self.workers)

    @property
    def has_min_workers(self) -> bool:
        return all(self.ready_count(group.device) >= group.min_workers for group in self.groups)

    @property
    def trouble(self) -> str | None:
        """Why no worker can serve for now, though the model has not failed."""
        reasons = [worker.status.trouble for worker in self.workers if worker.state is WorkerState.READY]
        if reasons and all(reasons):
            return reasons[0]
        return None if self.has_min_workers else self.outage  # A model that may sleep tries again on the next request.

    @property
    def lost_a_worker(self) -> bool:
        return self._loss is not None

    @property
    def outage(self) -> str | None:
        """How the last worker was lost, and what keeps the next from loading."""
        if not self._loss or self.ready_count():
            return None
        if self._shortage:
            return f"{self._loss}; the next could not start: {self._shortage}"
        awaited = next((worker.awaited for worker in self.workers if worker.awaited), None)
        return awaited and f"{self._loss}; the next is waiting for {awaited}"

    @property
    def waits_for_memory(self) -> bool:
        return self._budget.is_waiting(self)

    def set_adapters(self, table: AdapterTable) -> None:
        self._adapters = table
        for worker in self.workers:
            self._send_adapters(worker)

    def _send_adapters(self, worker: Worker) -> None:
        if self._adapters and worker.ready and worker.ready.max_length:
            worker.send(self._adapters)

    async def any_worker(self) -> None:
        """Return once one is ready, starting one if there is none."""
        self.admit()
        self._wanting_a_worker += 1
        self._start_error = None
        self.schedule_reconcile()
        try:
            await self._wait_until(lambda: bool(self.ready_count() or self.stopped or self.closed or self._start_error))
        finally:
            self._wanting_a_worker -= 1
        self.admit()
        if self._start_error and not self.ready_count():
            raise self._start_error

    def admit(self, allow_while_draining: bool = False) -> None:
        if (reason := self.closed or self.failure) and (self.stopped or not allow_while_draining):
            raise Unavailable(f"model {self.name} is not available: {reason}")

    async def _measure_memory(self, groups: list[WorkerGroup]) -> None:
        if any(self._launcher.needs_gpu_memory(group.device) for group in groups):
            await self._launcher.gpu_memory.update()

    async def start(self, spec: ModelSpec) -> None:
        self.planned = spec
        await self._budget.wait_for_neighbours(self)
        await self._measure_memory(self.groups)
        for group in self.groups:
            try:
                self._budget.check_could_fit(self, self._launcher.need(spec, group.device), max(1, group.min_workers))
            except OutOfMemory as error:
                if group.min_workers or not self._may_never_fit:
                    raise
                log.error("%s cannot be loaded, and its requests will be refused: %s", self.name, error)
                self._note_fault(f"No worker can start: {error}")
        self._spec = spec
        await self._wait_for_min_workers()
        for group in self.groups if not self.workers else ():
            self._launcher.prepare_spare(spec, group.device, at_once=True)

    async def rescale(self, groups: list[WorkerGroup]) -> None:
        """If the workers that this calls for cannot start, the old bounds hold."""
        await self._measure_memory(groups)
        before = list(self.groups)
        for group in groups:
            missing = group.min_workers - sum(worker.device == group.device for worker in self.workers)
            if missing > 0 and self._spec:
                self._budget.check_could_fit(self, self._launcher.need(self._spec, group.device), missing)
        self.groups[:] = groups
        try:
            await self._wait_for_min_workers()
        except LoadFailed:
            if self.groups == groups:
                self.groups[:] = [
                    replace(group, min_workers=0)
                    for group in groups
                    if all(group.device != old.device for old in before)
                ] + before
            raise

    async def try_one_worker(self) -> None:
        """Load one worker, even where the minimum is 0, to see that it can be done."""
        first, *others = self.groups
        await self.rescale([replace(first, min_workers=max(1, first.min_workers)), *others])
        await self.rescale([first, *others])

    async def _wait_for_min_workers(self) -> None:
        """Return once every group has its minimum number of ready workers, or raise what prevents that."""
        self._start_error, self._failures.no_start_before = None, 0.0
        self._reconcile()
        await self._wait_until(lambda: bool(self.has_min_workers or self.failure or self._start_error or self.closed))
        if not self.has_min_workers:
            raise self.failure or self._start_error or self.closed or AssertionError

    def fail(self, error: ServingError) -> None:
        self.failure = self.failure or error
        self._stop_everything(Unavailable(f"model {self.name} has failed: {error}"))

    async def close(self, reason: str, grace: float | None) -> None:
        """Admit nothing more, give running work `grace` seconds, and return when every process is gone."""
        self.closed = self.closed or Unavailable(reason)
        self.schedule_reconcile()
        try:
            async with asyncio.timeout(grace):
                await self._wait_until(lambda: self._queue.drained)
        except TimeoutError:
            log.warning("%s: ending %d unfinished request(s)", self.name, self._queue.open_requests)
        self._stop_everything(Unavailable(reason))
        await self._wait_until(lambda: not self.workers)

    def _stop_everything(self, error: ServingError) -> None:
        self.stopped = True
        self._launcher.forget(self)
        self._queue.end_all(error)
        for worker in self.workers:
            worker.stop()
        self.schedule_reconcile()

    async def _wait_until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self._change.clear()
            await self._change.wait()

    def schedule_reconcile(self) -> None:
        if not self._reconcile_due:
            self._reconcile_due = True
            asyncio.get_running_loop().call_soon(self._reconcile)

    def _reconcile(self) -> None:
        self._reconcile_due = False
        self._change.set()
        if self.stopped or not self._spec:
            return
        if self.has_min_workers and self.ready_count():
            self._failures.recovered(time.monotonic())
        self._queue.dispatch()
        self._scale(self._spec)
        for worker in self.workers:
            if worker.state is WorkerState.DRAINING and not worker.in_flight:
                worker.stop()
        self._launcher.divide_cores(self.settings, self._cpu_workers())
        loading = [worker for worker in self.workers if worker.state is WorkerState.LOADING]
        if any(all(process.pid for process in worker.processes) for worker in loading):
            self._shortage = None
        # A lost node may never come back, so the wait for it is no load.
        self._queue.pause_timers(any(not (self._loss and (self._shortage or worker.awaited)) for worker in loading))
        if self._tick is None:
            self._tick = asyncio.get_running_loop().call_later(TICK, self._on_tick)

    def _on_tick(self) -> None:
        self._tick = None
        self._reconcile()

    def _scale(self, spec: ModelSpec) -> None:
        now, settings = time.monotonic(), self.settings
        active = {
            worker.id: worker for worker in self.workers if worker.state in (WorkerState.LOADING, WorkerState.READY)
        }
        members = [
            WorkerLoad(w.id, w.device, w.state is WorkerState.LOADING, w.in_flight, now - w.last_used)
            for w in active.values()
        ]
        waiting = self._queue.waiting or int(bool(self._wanting_a_worker) and not self.ready_count())
        changes = plan_changes(self.groups, members, waiting, self._queue.slots, settings.max_idle_time)
        for worker_id in changes.retire:
            log.info(
                "%s is no longer needed, and stops after its %d job(s)",
                active[worker_id].name,
                active[worker_id].in_flight,
            )
            active[worker_id].state = WorkerState.DRAINING
        self._budget.keep_claims(self, changes.start)
        # A dying worker still holds its memory and its jobs, and its death may call for a pause.
        if any(worker.state is WorkerState.ENDING for worker in self.workers) or (self.closed and not waiting):
            return
        on_cpu = sum(not device.gpus for device in changes.start) + len(self._cpu_workers())
        for device in changes.start:
            if self.stopped or time.monotonic() < self._failures.no_start_before:
                break
            if self._launcher.needs_gpu_memory(device) and not self._launcher.gpu_memory.poll():
                continue  # until a later tick
            try:
                if self._needs_room_on(device) and not self._launcher.claim_room(spec, device, self):
                    continue
                worker = self._launcher.start(spec, device, on_cpu, self, self)
            except LoadFailed as error:
                self._start_failed(error, is_shortage=isinstance(error, Shortage | OutOfMemory))
            else:
                pids = "".join(f", pid {process.pid}" for process in worker.processes if process.pid)
                log.info("%s: started on %s%s", worker.name, device, pids)
                self.workers.append(worker)
            self._budget.keep_claims(self, set(changes.start) - {device})

    def _needs_room_on(self, device: Device) -> bool:
        """Other models make room for its first worker and for its minimum. Any more take only what is free."""
        active = [worker for worker in self.workers if worker.state in (WorkerState.LOADING, WorkerState.READY)]
        least = sum(group.min_workers for group in self.groups if group.device == device)
        return not active or sum(worker.device == device for worker in active) < least

    def _cpu_workers(self) -> list[Worker]:
        return [worker for worker in self.workers if not worker.device.gpus and worker.state is not WorkerState.ENDING]

    def on_worker_ready(self, worker: Worker) -> None:
        assert worker.ready
        ready = worker.ready
        sizes = f"; context of {ready.max_length} tokens, cache of {ready.cache_tokens}" if ready.max_length else ""
        log.info("%s is ready: %s, %d thread(s)%s", worker.name, ready.description, worker.threads, sizes)
        self._has_served, self.last_ready, self._loss, self._shortage = True, ready, None, None
        self._launcher.gpu_memory.invalidate()
        if self._spec:
            self._launcher.prepare_spare(self._spec, worker.device, at_once=False)
        self._send_adapters(worker)
        self._queue.on_worker_ready(worker)
        self.schedule_reconcile()

    def on_message(self, worker: Worker, message: Message) -> None:
        if isinstance(message, Status):
            self._metrics.stepped(message)
        else:
            self._queue.on_message(worker, message)

    def on_worker_exit(self, worker: Worker, fault: str | None) -> None:
        self.workers.remove(worker)
        self._budget.release(worker)
        self._launcher.gpu_memory.invalidate()
        self._queue.on_worker_exit(worker, fault)
        self.schedule_reconcile()
        if fault is None or self.stopped:
            return
        if not worker.startup_failure:
            log.error("%s (pid %s) %s", worker.name, worker.failed_process.pid, fault)
            for line in worker.failed_process.last_lines:
                log.error("%s last wrote: %s", worker.name, line)
        if worker.ready:
            self._loss = f"worker {worker.id} {fault}"
            self._note_fault(f"Worker {worker.id} {fault}")
            self._count_failure(f"a worker {fault}")
        elif failure := worker.startup_failure:
            error = (OutOfMemory if failure.out_of_memory else LoadFailed)(fault)
            self._start_failed(error, is_shortage=failure.is_shortage)
        else:
            self._start_failed(LoadFailed(f"the worker {fault}"), is_shortage=bool(worker.awaited))

    def _start_failed(self, error: LoadFailed, *, is_shortage: bool = False) -> None:
        """`is_shortage`: the machine or cluster could not afford a process, which says nothing against the model."""
        may_pass = is_shortage or isinstance(error, OutOfMemory)
        self._start_error, self._shortage = error, error if is_shortage else None
        self._change.set()
        # What has never worked will not work on a second try; but memory may come free for a model at zero workers.
        if not self._has_served and not (self.has_min_workers and may_pass):
            self.fail(error)
            return
        log.error("%s: a new worker could not start: %s", self.name, error)
        self._note_fault(f"A new worker could not start: {error}")
        if self.ready_count() and self.has_min_workers:
            self._failures.hold_off(time.monotonic())
        elif self.has_min_workers and may_pass:  # No worker has failed; a later request may fit.
            if not self.workers:
                self._queue.end_all(error)
            self._failures.hold_off(time.monotonic(), briefly=True)
        elif is_shortage:
            self._failures.no_start_before = time.monotonic() + SHORTAGE_DELAY
        else:
            self._count_failure(str(error), may_give_up=not self.ready_count())

    def _note_fault(self, cause: str) -> None:
        if self.faults and self.faults[-1].cause == cause:  # Retries must not push out the fault that called for them.
            self.faults.pop()
        self.faults.append(Fault(time.time(), cause))

    def _count_failure(self, what: str, *, may_give_up: bool = True) -> None:
        now, limit = time.monotonic(), self.settings.retry_threshold
        self._failures.record(now)
        if self._failures.count > limit and may_give_up and not self._never_give_up:
            error = LoadFailed(
                f"{self._failures.count} worker failure(s) passed retry_threshold={limit}; the last: {what}"
            )
            log.error("%s has failed: %s", self.name, error)
            self.fail(error)
            self._gave_up()
        else:
            self._metrics.restarts.inc()
            delay = self._failures.no_start_before - now
            log.warning(
                "%s: failure %d (retry_threshold=%d); the next start is in %g s",
                self.name,
                self._failures.count,
                limit,
                round(delay, 2),
            )
