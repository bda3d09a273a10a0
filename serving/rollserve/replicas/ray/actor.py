"""Runs on a node: starts the same worker process as the local launcher does, and relays its frames and output."""

import asyncio
import contextlib
from dataclasses import dataclass, field

import ray

from rollserve_engine.metadata.machine import usable_cores
from rollserve_engine.protocol.config import EngineConfig
from rollserve_engine.protocol.control import LoadProgress, StartupFailed
from rollserve_engine.protocol.frames import HEADER, FrameReader, encode

from ...errors import OutOfMemory, ServingError
from ...planning.spec import ModelSpec
from ...threads import in_thread
from ..process import WorkerProcess, rank_variables
from .assignment import Assignment

CHUNK = 1 << 16


@dataclass
class Update:
    """All that has happened since the front end last asked."""

    frames: bytearray = field(default_factory=bytearray)
    lines: list[str] = field(default_factory=list)
    pid: int | None = None
    ended: str | None = None


class Relay:
    """The worker exits when its socket closes, so it cannot outlive this actor; nor can the actor its owner."""

    def __init__(self) -> None:
        self._update = Update()
        self._has_update = asyncio.Event()
        self._inbox: asyncio.Queue[bytes] = asyncio.Queue()
        self._process: WorkerProcess | None = None
        self._running: asyncio.Task[None] | None = None

    async def locate(self) -> tuple[str, int]:
        """The node's id, and its usable cores."""
        return ray.get_runtime_context().get_node_id(), usable_cores()

    async def start(self, node: str, assignment: Assignment) -> None:
        self._running = asyncio.create_task(self._run(node, assignment))

    async def send(self, data: bytes) -> None:
        self._inbox.put_nowait(data)

    async def receive(self) -> Update:
        await self._has_update.wait()
        self._has_update.clear()
        update, self._update = self._update, Update()
        return update

    async def kill(self) -> None:
        if self._process:
            self._process.kill()
        elif self._running:
            self._running.cancel()
            self._end("was stopped")

    def _add_frames(self, data: bytes) -> None:
        self._update.frames += data
        self._has_update.set()

    def _add_line(self, line: str) -> None:
        self._update.lines.append(line)
        self._has_update.set()

    def _end(self, how: str) -> None:
        self._update.ended = how
        self._has_update.set()

    async def _run(self, node: str, assignment: Assignment) -> None:
        loop = asyncio.get_running_loop()
        exited: asyncio.Future[str] = loop.create_future()

        def report(progress: LoadProgress) -> None:
            loop.call_soon_threadsafe(self._add_frames, encode([progress]))

        def write(line: str) -> None:
            loop.call_soon_threadsafe(self._add_line, line)

        try:
            report(LoadProgress(f"finding its files on node {node}"))
            spec = await in_thread(lambda: assignment.localize(report))
            await in_thread(assignment.check_memory)
            # Ray has set CUDA_VISIBLE_DEVICES, if it granted any GPU.
            variables = ({} if assignment.gpus else {"CUDA_VISIBLE_DEVICES": ""}) | spec.variables
            # Each actor sees its own GPU alone.
            variables |= rank_variables(assignment.rank, 0, assignment.parallel.ranks)
            self._process = WorkerProcess(spec.interpreter.executable, write, variables, exited.set_result)
        except Exception as error:
            reason = str(error) if isinstance(error, ServingError) else f"{type(error).__name__}: {error}"
            too_large = isinstance(error, OutOfMemory)
            self._add_frames(encode([StartupFailed(f"on node {node}: {reason}", too_large, is_shortage=too_large)]))
            self._end("could not start")
            return
        self._update.pid = self._process.pid
        self._has_update.set()

        reader, writer = await asyncio.open_connection(sock=self._process.socket)
        forwarding = asyncio.create_task(self._forward(writer, assignment, spec))
        with contextlib.suppress(ConnectionError):
            while data := await reader.read(CHUNK):
                self._add_frames(data)
        forwarding.cancel()
        self._end(await exited)

    async def _forward(self, writer: asyncio.StreamWriter, assignment: Assignment, spec: ModelSpec) -> None:
        """The first frame is the `EngineConfig`. Those after it pass unread."""
        data = b""
        while len(data) < HEADER.size or len(data) < (end := HEADER.size + HEADER.unpack_from(data)[1]):
            data += await self._inbox.get()
        (load,) = FrameReader().feed(data[:end])
        assert isinstance(load, EngineConfig)
        writer.write(encode([assignment.for_this_node(load, spec)]) + data[end:])
        while True:
            writer.write(await self._inbox.get())
