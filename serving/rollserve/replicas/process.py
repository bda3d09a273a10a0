"""A worker's process on this machine: its socket, its output, and its end."""

import asyncio
import contextlib
import logging
import os
import signal
import socket
import subprocess
import threading
from collections import deque
from collections.abc import Callable, Mapping
from typing import Protocol

log = logging.getLogger("rollserve.worker")
metrics_log = logging.getLogger("rollserve.metrics")

LAST_LINES = 20
LONGEST_LINE = 8192
LEVELS = logging.getLevelNamesMapping()
# Libraries size their own thread pools for the whole machine, and ours divides the cores among the workers.
QUIET_LIBRARIES = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "PYTHONFAULTHANDLER": "1",
    "PYTHONUNBUFFERED": "1",
}


def describe_exit(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    hint = " (if nobody sent it, the system ran out of memory)" if status == -signal.SIGKILL else ""
    try:
        return f"was killed by {signal.Signals(-status).name}{hint}"
    except ValueError:
        return f"was killed by signal {-status}"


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

    def kill(self) -> None:
        """End it and all that it has started. May be called at any time, and again."""


class WorkerProcess:
    """The socket is one of a pair, so it has no path to guard or clean up, and it closes when either side dies."""

    node = None

    def __init__(
        self,
        executable: str,
        wrote: Callable[[str], object],
        variables: Mapping[str, str],
        exited: Callable[[str], object],
    ) -> None:
        """`wrote` gets each line of its output, on another thread."""
        self.last_lines: deque[str] = deque(maxlen=LAST_LINES)
        self._wrote = wrote
        inherited = {key: value for key, value in os.environ.items() if not key.startswith("SERVING_")}
        self.socket, theirs = socket.socketpair()
        with theirs:
            # In a group of its own, Ctrl-C reaches the front end alone, and one signal ends all that it has started.
            self._process = subprocess.Popen(
                [executable, "-P", "-m", "rollserve_engine.worker", str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                env={**QUIET_LIBRARIES, **inherited, **variables},
                process_group=0,
            )
        self.pid = self._process.pid
        self._reaped = False
        self._relay = threading.Thread(target=self._relay_output, daemon=True)
        self._relay.start()
        threading.Thread(target=self._wait, args=(asyncio.get_running_loop(), exited), daemon=True).start()

    def kill(self) -> None:
        if not self._reaped:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal.SIGKILL)

    def _relay_output(self) -> None:
        assert self._process.stdout
        with self._process.stdout as output:
            while raw := output.readline(LONGEST_LINE):
                if line := raw.decode(errors="replace").rstrip():
                    self.last_lines.append(line)
                    self._wrote(line)

    def _wait(self, loop: asyncio.AbstractEventLoop, exited: Callable[[str], object]) -> None:
        status = self._process.wait()
        self.kill()  # its children
        self._reaped = True
        self._relay.join(timeout=1)
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(exited, describe_exit(status))
