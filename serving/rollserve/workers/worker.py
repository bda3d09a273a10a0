"""One worker as the front end sees it."""

import asyncio
import time
from collections.abc import Mapping
from datetime import UTC, datetime
from enum import StrEnum
from itertools import count
from typing import Protocol, cast

from rollserve_engine.protocol.frames import FrameReader, ProtocolError, encode
from rollserve_engine.protocol.messages import Load, LoadFailed, LoadProgress, Message, Ready, Status

from ..config.model_settings import ModelSettings
from .deadline import Deadline
from .placement import Device
from .process import WorkerProcess, describe_exit
from .progress import LoadMonitor

EXIT_GRACE = 2.0  # for a process whose socket has closed to end by itself, so that we learn its own status
NEARLY_STUCK = 0.1  # of predict_timeout

_ids = count(1)


class State(StrEnum):
    LOADING = "LOADING"
    READY = "READY"
    DRAINING = "UNLOADING"  # finishes its jobs and gets no more
    ENDING = "STOPPING"  # its process is about to be reaped


class Owner(Protocol):
    def worker_ready(self, worker: "Worker") -> None: ...
    def worker_said(self, worker: "Worker", message: Message) -> None: ...
    def worker_ended(self, worker: "Worker", fault: str | None) -> None: ...


class Worker(asyncio.Protocol):
    def __init__(
        self,
        model: str,
        device: Device,
        load: Load,
        variables: Mapping[str, str],
        settings: ModelSettings,
        owner: Owner,
    ) -> None:
        self.id = next(_ids)
        self.name = f"{model} worker {self.id}"
        self.device, self.threads = device, load.threads
        self.state = State.LOADING
        self.started = datetime.now(UTC)
        self.ready: Ready | None = None
        self.status = Status()
        self.jobs: set[int] = set()
        self.tokenizing: set[int] = set()
        self.last_used = time.monotonic()
        self.load_refused = False

        self._owner = owner
        self._reader = FrameReader()
        self._transport: asyncio.Transport | None = None
        self._first_message = load
        self._fault: str | None = None
        self._stopped_on_purpose = False
        self.process = WorkerProcess(self.name, variables, self._exited)
        self.monitor = LoadMonitor(
            self.name, "starting", settings.model_loading_timeout, lambda stall: self._kill(f"made {stall}")
        )
        stuck = f"was silent for {settings.predict_timeout:g} s (option.predict_timeout), and was killed"
        self._heartbeat = Deadline(settings.predict_timeout, lambda: self._kill(stuck))
        self._exit_grace = Deadline(EXIT_GRACE, lambda: self._kill("closed its socket, and was killed"))
        loop = asyncio.get_running_loop()
        self._connecting = loop.create_task(loop.connect_accepted_socket(lambda: self, self.process.socket))

    @property
    def load(self) -> int:
        return len(self.jobs) + len(self.tokenizing)

    @property
    def dying(self) -> bool:
        return self.state is State.ENDING or self._heartbeat.share_left < NEARLY_STUCK

    def send(self, message: Message) -> None:
        if self._transport and not self._transport.is_closing():
            self._transport.write(encode([message]))

    def stop(self) -> None:
        """A worker keeps nothing that needs saving."""
        self._stopped_on_purpose = self._stopped_on_purpose or self.state is not State.ENDING
        self._kill(None)

    def _kill(self, fault: str | None) -> None:
        self._fault = self._fault or fault
        self.state = State.ENDING
        self.process.kill()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        if self.state is State.ENDING:
            self._transport.abort()
        self.send(self._first_message)

    def connection_lost(self, error: Exception | None) -> None:
        if self.state is not State.ENDING:
            self.state = State.ENDING
            self._exit_grace.restart()

    def data_received(self, data: bytes) -> None:
        try:
            for message in self._reader.feed(data):
                self._handle(message)
        except ProtocolError as error:
            self._kill(f"broke the protocol: {error}")

    def _handle(self, message: Message) -> None:
        match message:
            case LoadProgress():
                self.monitor.report(message)
            case LoadFailed():
                self.load_refused = True
                self._kill(message.message)
            case Ready() if self.state is State.LOADING:
                self.monitor.stop()
                self._heartbeat.restart()
                self.state, self.ready, self.last_used = State.READY, message, time.monotonic()
                self._owner.worker_ready(self)
            case Status():
                self._heartbeat.restart()
                self.status = message
                self._owner.worker_said(self, message)
            case _:
                self._owner.worker_said(self, message)

    def _exited(self, status: int) -> None:
        self.state = State.ENDING
        self.monitor.stop()
        self._heartbeat.stop()
        self._exit_grace.stop()
        if self._transport:
            self._transport.abort()
        phase = "" if self.ready else f" while {self.monitor.progress.phase}"
        self._owner.worker_ended(
            self, None if self._stopped_on_purpose else self._fault or describe_exit(status) + phase
        )
