"""The GPUs' free memory. nvidia-smi may take seconds, so it runs in a thread and its answer is kept for a moment."""

import asyncio
import time
from typing import NamedTuple

from ..planning.placement import find_gpus
from ..threads import in_thread

MAX_AGE = 2.0  # Other programs take memory too.


class Reading(NamedTuple):
    free_bytes: dict[str, int | None]  # by UUID
    finished_at: float


class GpuMemory:
    def __init__(self) -> None:
        self.free_bytes: dict[str, int | None] = {}
        self._reading: asyncio.Task[Reading] | None = None

    def poll(self) -> bool:
        """Whether `free_bytes` is up to date. If it is not, a reading is under way."""
        reading = self._reading
        if reading is None or (reading.done() and time.monotonic() - reading.result().finished_at > MAX_AGE):
            self._reading = reading = asyncio.create_task(_read())
        if reading.done():
            self.free_bytes = reading.result().free_bytes
        return reading.done()

    async def update(self) -> None:
        while not self.poll():
            assert self._reading
            await asyncio.shield(self._reading)

    def invalidate(self) -> None:
        """A worker has taken its memory, or given it back."""
        self._reading = None


async def _read() -> Reading:
    try:
        free_bytes = dict(await in_thread(find_gpus))
    except (OSError, RuntimeError):  # The machine is short of threads or descriptors, for now.
        free_bytes = {}
    return Reading(free_bytes, time.monotonic())
