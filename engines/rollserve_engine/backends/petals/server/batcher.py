"""Runs the steps of concurrent sessions as one batch, on a thread of its own so that the server still answers pings."""

import asyncio
import threading
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import NamedTuple

import torch
from torch import Tensor

from ....generation.sequence import Chunk
from ..model.blocks import MAX_ROWS, BlockRunner


class Task(NamedTuple):
    blocks: range
    chunk: Chunk
    states: Tensor
    result: asyncio.Future[Tensor]


class Batcher:
    """It never waits for a batch to fill: what has arrived during one forward makes up the next."""

    def __init__(self, runner: BlockRunner) -> None:
        self._runner, self._arrived = runner, SimpleQueue[Task]()
        self.forwards = 0
        threading.Thread(target=self._work, name="blocks", daemon=True).start()

    def submit(self, blocks: range, chunk: Chunk, states: Tensor) -> asyncio.Future[Tensor]:
        """The chunk's cache must stay its own until the result is there."""
        self._arrived.put(task := Task(blocks, chunk, states, asyncio.get_running_loop().create_future()))
        return task.result

    @torch.inference_mode()
    def _work(self) -> None:
        if self._runner.kernels.device.type == "cuda":  # Triton launches on the thread's own.
            torch.cuda.set_device(self._runner.kernels.device)
        waiting: list[Task] = []
        while True:
            with suppress(Empty):
                while True:
                    waiting.append(self._arrived.get(block=not waiting))
            batch, waiting = _next_batch(waiting)
            self.forwards += 1
            outcomes: list[Tensor] | Exception
            try:
                states = torch.cat([task.states for task in batch])
                states = self._runner.forward(batch[0].blocks, [task.chunk for task in batch], states)
                outcomes = list(states.split([len(task.states) for task in batch]))
            except Exception as error:  # The clients compute their sequences again.
                outcomes = error
            batch[0].result.get_loop().call_soon_threadsafe(_deliver, batch, outcomes)


def _next_batch(waiting: list[Task]) -> tuple[list[Task], list[Task]]:
    """The oldest task, with the others that take the same blocks and fit; and the rest."""
    batch, rest, room = [], [], MAX_ROWS
    for task in waiting:
        if task.blocks == waiting[0].blocks and len(task.states) <= room:
            batch.append(task)
            room -= len(task.states)
        else:
            rest.append(task)
    return batch, rest


def _deliver(batch: list[Task], outcomes: list[Tensor] | Exception) -> None:
    for index, task in enumerate(batch):
        if task.result.cancelled():
            continue
        if isinstance(outcomes, Exception):
            task.result.set_exception(outcomes)
        else:
            task.result.set_result(outcomes[index])
