"""The processes of a swarm on this machine. Each ends, with all that it has started, when we do."""

import contextlib
import json
import os
import signal
import subprocess
import threading
from collections import deque
from collections.abc import Callable
from queue import Empty, SimpleQueue
from typing import IO, Any, Self

from ..artifacts.environments.python import Interpreter
from ..errors import LoadFailed
from ..replicas.process import LAST_LINES, QUIET_LIBRARIES, describe_exit

NODE = "rollserve_engine.backends.petals.node"
FAREWELL = 5.0

Report = dict[str, Any]


class SwarmNode:
    def __init__(
        self,
        role: str,
        name: str,
        interpreter: Interpreter,
        said: Callable[["SwarmNode", Report], object],
        wrote: Callable[[str], object],
    ) -> None:
        self.name = name
        self.last_lines: deque[str] = deque(maxlen=LAST_LINES)
        self._said, self._wrote = said, wrote
        self._process = subprocess.Popen(
            [interpreter.executable, "-P", "-m", NODE, role],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env={**QUIET_LIBRARIES, **os.environ, **interpreter.variables_with({}), "HF_HUB_OFFLINE": "1"},
            process_group=0,
            bufsize=0,
        )
        self.pid = self._process.pid
        self._readers = [
            threading.Thread(target=read, args=(pipe,), daemon=True)
            for read, pipe in ((self._read_reports, self._process.stdout), (self._read_output, self._process.stderr))
        ]
        self._waiter = threading.Thread(target=self._wait, daemon=True)
        for thread in (*self._readers, self._waiter):
            thread.start()

    def order(self, **order: object) -> None:
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError):  # Its end is reported anyway.
            self._process.stdin.write(json.dumps(order).encode() + b"\n")

    def dismiss(self) -> None:
        assert self._process.stdin
        self._process.stdin.close()

    def join(self) -> None:
        self._waiter.join(FAREWELL)
        self._process.kill()
        self._waiter.join()

    def _read_reports(self, pipe: IO[bytes]) -> None:
        with pipe:
            for line in pipe:
                with contextlib.suppress(ValueError):  # What a library printed as it was imported.
                    self._said(self, dict(json.loads(line)))

    def _read_output(self, pipe: IO[bytes]) -> None:
        with pipe:
            for raw in pipe:
                self.last_lines.append(line := raw.decode(errors="replace").rstrip())
                self._wrote(f"{self.name}: {line}")

    def _wait(self) -> None:
        status = self._process.wait()
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)
        for reader in self._readers:
            reader.join(1)
        self._said(self, {"ended": describe_exit(status)})


class SwarmNodes:
    def __init__(self, interpreter: Interpreter, timeout: float, wrote: Callable[[str], object]) -> None:
        self._interpreter, self._timeout, self._wrote = interpreter, timeout, wrote
        self._nodes: list[SwarmNode] = []
        self._reports: SimpleQueue[tuple[SwarmNode, Report]] = SimpleQueue()

    def start(self, role: str, name: str) -> SwarmNode:
        """It does its slow imports at once, and then waits for its order."""
        node = SwarmNode(role, name, self._interpreter, lambda *report: self._reports.put(report), self._wrote)
        self._nodes.append(node)
        return node

    def next_report(self) -> tuple[SwarmNode, Report]:
        return self._reports.get()

    def next_progress(self) -> tuple[SwarmNode, Report]:
        """Raises LoadFailed if a node fails, or if none has anything to say for too long."""
        try:
            node, report = self._reports.get(timeout=self._timeout)
        except Empty:
            stall = f"no progress for {self._timeout:g} s (option.model_loading_timeout); --verbose shows more"
            raise LoadFailed(stall) from None
        if "error" in report:
            raise LoadFailed(f"{node.name}: {report['error']}")
        if "ended" in report:
            raise LoadFailed("\n".join([f"{node.name} {report['ended']}", *node.last_lines]))
        return node, report

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        for node in self._nodes:
            node.dismiss()
        for node in self._nodes:
            node.join()
