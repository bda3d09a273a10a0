"""One worker as the front end sees it."""

import asyncio
import socket
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from enum import StrEnum
from functools import partial
from itertools import count
from typing import Protocol, cast

from rollserve_engine.protocol.base import Message
from rollserve_engine.protocol.config import EngineConfig, Rendezvous
from rollserve_engine.protocol.control import Coverage, LoadProgress, Ready, SetThreads, StartupFailed, Status
from rollserve_engine.protocol.frames import FrameReader, ProtocolError, encode
from rollserve_engine.protocol.generate import GeneratedToken
from rollserve_engine.protocol.invoke import Invoke

from ..config.settings.model import ModelSettings
from ..planning.placement import Device
from ..timers import Deadline
from .process import Exited, Process
from .progress import LoadMonitor


class Link(asyncio.Protocol):
    """The front end's end of one process's socket."""

    def __init__(
        self, connection: socket.socket, received: Callable[[Message], None], broken: Callable[[str | None], None]
    ) -> None:
        """`broken` is told what was wrong with a frame, or nothing if the socket just closed."""
        self._received, self._broken = received, broken
        self._reader = FrameReader()
        self._transport: asyncio.Transport | None = None
        self._early: list[Message] = []
        self._closed = False
        loop = asyncio.get_running_loop()
        self._connecting = loop.create_task(loop.connect_accepted_socket(lambda: self, connection))

    def send(self, message: Message) -> None:
        if self._transport is None:
            self._early.append(message)
        elif not self._transport.is_closing():
            self._transport.write(encode([message]))

    def close(self) -> None:
        self._closed = True
        if self._transport:
            self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        if self._closed:
            self.close()
        while self._early:
            self.send(self._early.pop(0))

    def connection_lost(self, error: Exception | None) -> None:
        self._broken(None)

    def data_received(self, data: bytes) -> None:
        try:
            for message in self._reader.feed(data):
                self._received(message)
        except ProtocolError as error:
            self._broken(str(error))


Spawn = Callable[[list[str], Exited], Sequence[Process]]  # given each rank's name

EXIT_GRACE = 2.0  # for a process whose socket has closed to end by itself, so that we learn its own status
NEARLY_STUCK = 0.1  # of predict_timeout

_ids = count(1)


class WorkerState(StrEnum):
    LOADING = "LOADING"
    READY = "READY"
    DRAINING = "UNLOADING"  # finishes its jobs and gets no more
    ENDING = "STOPPING"  # its process is about to be reaped


class WorkerListener(Protocol):
    def on_worker_ready(self, worker: "Worker") -> None: ...
    def on_message(self, worker: "Worker", message: Message) -> None: ...
    def on_worker_exit(self, worker: "Worker", fault: str | None) -> None: ...


class Worker:
    """One process, or a group of ranks that live and die together. Rank 0 gets the jobs, and answers for all."""

    def __init__(
        self,
        model: str,
        device: Device,
        configs: list[EngineConfig],
        spawn: Spawn,
        settings: ModelSettings,
        listener: WorkerListener,
    ) -> None:
        self.id = next(_ids)
        self.name = f"{model} worker {self.id}"
        self.device, self.threads = device, configs[0].threads
        self.state = WorkerState.LOADING
        self.started = datetime.now(UTC)
        self.ready: Ready | None = None
        self.status = Status()
        self.coverage: Coverage | None = None  # of its Petals swarm
        self.jobs: set[int] = set()
        self.tokenizing: dict[int, bool] = {}  # by request: whether its prompts are long
        self.calls: set[int] = set()  # that its handler has not finished
        self.last_used = time.monotonic()
        self.ready_at, self.load_seconds = 0.0, 0.0
        self.mapped_from, self.mapped_bytes = "", 0  # as in `Ready`; the bytes are those of all its ranks
        self.startup_failure: StartupFailed | None = None  # its own reason for not loading

        self._listener, self._configs = listener, configs
        self._fault: str | None = None
        self._stopped_on_purpose = False
        names = [f"{self.name} rank {config.rank}" for config in configs] if len(configs) > 1 else [self.name]
        self.processes = spawn(names, self._exited)
        self.failed_process = self.processes[0]  # the process whose last lines explain a fault
        self._alive, self._loading = set(range(len(configs))), set(range(len(configs)))
        self._first_ready: Ready | None = None
        self._links = [
            Link(process.socket, partial(self._handle, rank), self._broken)
            for rank, process in enumerate(self.processes)
        ]
        self.monitor = LoadMonitor(
            self.name, "starting", settings.model_loading_timeout, lambda stall: self._kill(f"made {stall}")
        )
        self._timeout = settings.predict_timeout
        self._heartbeat = Deadline(settings.predict_timeout, self._on_missed_heartbeat)
        self._invokes = 0
        self._followers: dict[int, Deadline] = {}  # of the ranks that make a handler's calls beside rank 0
        self._heard_at_invoke: dict[int, int] = {}
        self._exit_grace = Deadline(EXIT_GRACE, lambda: self._kill("closed its socket, and was killed"))
        self.send(configs[0])

    @property
    def in_flight(self) -> int:
        return len(self.jobs) + len(self.tokenizing) + len(self.calls)

    @property
    def dying(self) -> bool:
        return self.state is WorkerState.ENDING or self._heartbeat.share_left < NEARLY_STUCK

    @property
    def awaited(self) -> str | None:
        return next((process.awaited for process in self.processes if process.awaited), None)

    def send(self, message: Message) -> None:
        self._links[0].send(message)

    def send_call(self, message: Invoke) -> None:
        """Outside rolling mode, every rank makes every call."""
        self._invokes += 1
        for link in self._links[: 1 if self.ready and self.ready.max_length else None]:
            link.send(message)

    def kill_as_stuck(self) -> None:
        self._kill(f"was silent for {self._timeout:g} s (option.predict_timeout), and was killed")

    def _on_missed_heartbeat(self) -> None:
        handling = self._configs[0].handling
        if self.calls and handling and handling.mode == "plain":  # Its calls have timers of their own.
            self._heartbeat.restart()
        else:
            self.kill_as_stuck()

    def set_threads(self, threads: int) -> None:
        """For each rank."""
        if threads != self.threads:
            self.threads = threads
            for link in self._links:
                link.send(SetThreads(threads))

    def stop(self) -> None:
        """Kills it at once: a worker keeps nothing that needs saving."""
        self._stopped_on_purpose = self._stopped_on_purpose or self.state is not WorkerState.ENDING
        self._kill(None)

    def _kill(self, fault: str | None) -> None:
        self._fault = self._fault or fault
        self.state = WorkerState.ENDING
        for process in self.processes:
            process.kill()

    def _broken(self, complaint: str | None) -> None:
        if complaint:
            self._kill(f"broke the protocol: {complaint}")
        elif self.state is not WorkerState.ENDING:
            self.state = WorkerState.ENDING
            self._exit_grace.restart()

    def _handle(self, rank: int, message: Message) -> None:
        match message:
            case GeneratedToken():  # The commonest message is matched first.
                self._listener.on_message(self, message)
            case LoadProgress():
                self.monitor.report(message, shown=rank == 0)
            case StartupFailed():
                self.startup_failure = message if self._fault is None else self.startup_failure
                self._kill(message.message)
            case Rendezvous():
                for link, config in zip(self._links[1:], self._configs[1:], strict=True):
                    link.send(replace(config, rendezvous=message))
            case Ready() if self.state is WorkerState.LOADING:
                self._on_ready(rank, message)
            case Status() if rank:
                self._heard_from(rank)
            case Status():
                if self.ready:
                    self._heartbeat.restart()
                self.status, self.coverage = message, message.coverage or self.coverage
                self._listener.on_message(self, message)
            case _:
                self._listener.on_message(self, message)

    def _heard_from(self, rank: int) -> None:
        if rank not in self._followers:
            self._followers[rank] = Deadline(self._timeout, partial(self._on_silent_follower, rank))
        self._followers[rank].restart()
        self._heard_at_invoke[rank] = self._invokes

    def _on_silent_follower(self, rank: int) -> None:
        """In the present call it may be waiting for rank 0, which has timers of its own."""
        if self.calls and self._invokes <= self._heard_at_invoke[rank] + 1:
            self._followers[rank].restart()
        else:
            self.failed_process = self.failed_process if self._fault else self.processes[rank]
            self._kill(f"lost rank {rank}, which was silent for {self._timeout:g} s (option.predict_timeout)")

    def _on_ready(self, rank: int, message: Ready) -> None:
        self._loading.remove(rank)
        if rank and (handling := self._configs[0].handling) and handling.distributed:
            self._heard_from(rank)
        self._first_ready = self._first_ready if rank else message
        self.mapped_from = self.mapped_from if rank else message.mapped_from
        self.mapped_bytes += message.mapped_bytes
        if not self._loading:
            self.monitor.stop()
            self._heartbeat.restart()
            self.state, self.ready, self.ready_at = WorkerState.READY, self._first_ready, time.monotonic()
            self.load_seconds, self.last_used = self.ready_at - self.last_used, self.ready_at
            self._listener.on_worker_ready(self)

    def _exited(self, rank: int, how: str) -> None:
        if self._fault is None:
            self.failed_process = self.processes[rank]
        phase = "" if self.ready else f" while {self.monitor.progress.phase}"
        self._kill(f"lost rank {rank}, which {how}{phase}" if len(self.processes) > 1 else how + phase)
        self._alive.remove(rank)
        if self._alive:
            return
        self.monitor.stop()
        for timer in (self._heartbeat, self._exit_grace, *self._followers.values()):
            timer.stop()
        for link in self._links:
            link.close()
        silent = sorted({f"; node {process.node} did not answer" for process in self.processes if process.out_of_reach})
        self._listener.on_worker_exit(self, None if self._stopped_on_purpose else f"{self._fault}{''.join(silent)}")
