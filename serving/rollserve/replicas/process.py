"""A worker's process on this machine: its socket, its variables and its log."""

import asyncio
import contextlib
import logging
import os
import socket
from collections import deque
from collections.abc import Callable, Mapping
from typing import Protocol

from ..processes import ENGINE_VARIABLES, ChildProcess

log = logging.getLogger("rollserve.worker")
metrics_log = logging.getLogger("rollserve.metrics")

LEVELS = logging.getLevelNamesMapping()


def rank_variables(rank: int, local_rank: int, ranks: int) -> dict[str, str]:
    """As torchrun sets them, for code that looks there. `local_rank` indexes the GPUs that the process sees."""
    return {"RANK": str(rank), "LOCAL_RANK": str(local_rank), "WORLD_SIZE": str(ranks)} if ranks > 1 else {}


def log_output(name: str, line: str) -> None:
    word, _, rest = line.partition(" ")
    text = rest if word in LEVELS else line
    if "[METRICS]" in line:  # as DJL's handlers mark them
        metrics_log.info("%s: %s", name, text)
    else:
        log.log(LEVELS.get(word, logging.INFO), "%s: %s", name, text)


Exited = Callable[[int, str], object]  # the rank, and how it ended: "was killed by ..."


class Process(Protocol):
    """All that a worker needs from a launcher, for each of its ranks. Its end is reported exactly once."""

    socket: socket.socket  # carries its frames
    last_lines: deque[str]

    @property
    def pid(self) -> int | None: ...

    @property
    def node(self) -> str | None: ...

    @property
    def awaited(self) -> str | None:
        """The resources that it cannot begin without, while its cluster has not granted them."""

    @property
    def out_of_reach(self) -> bool:
        """Whether its node never confirmed its end."""

    def kill(self) -> None:
        """End it and all that it has started. May be called at any time, and again."""


class WorkerProcess(ChildProcess):
    """The socket is one of a pair, so it has no path to guard or clean up, and it closes when either side dies."""

    node = awaited = None
    out_of_reach = False

    def __init__(
        self,
        executable: str,
        on_output: Callable[[str], object],
        variables: Mapping[str, str],
        on_exit: Callable[[str], object],
    ) -> None:
        """`on_output` runs on another thread, and `on_exit` on the event loop."""
        loop = asyncio.get_running_loop()

        def report_exit(how: str) -> None:
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(on_exit, how)

        inherited = {key: value for key, value in os.environ.items() if not key.startswith("SERVING_")}
        variables = {**ENGINE_VARIABLES, **inherited, **variables}
        self.socket, theirs = socket.socketpair()
        with theirs:
            command = [executable, "-P", "-m", "rollserve_engine.worker", str(theirs.fileno())]
            super().__init__(command, variables, on_output, report_exit, pass_fds=[theirs.fileno()])
