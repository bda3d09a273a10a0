"""The processes of a swarm on this machine. Each ends, with all that it has started, when we do."""

import contextlib
import json
import os
from collections.abc import Callable
from queue import Empty, SimpleQueue
from typing import Any, Self

from ..artifacts.environments.python import Interpreter
from ..errors import LoadFailed
from ..processes import ENGINE_VARIABLES, ChildProcess

NODE_MODULE = "rollserve_engine.backends.petals.node"
SHUTDOWN_TIMEOUT = 5.0

Message = dict[str, Any]


class SwarmNode(ChildProcess):
    """Reads its configuration as a line of JSON, reports in lines of JSON, and shuts down when its stdin closes."""

    def __init__(self, role: str, name: str, nodes: "SwarmNodes", interpreter: Interpreter) -> None:
        def receive(line: bytes) -> None:
            with contextlib.suppress(ValueError):  # What a library printed as it was imported.
                nodes.messages.put((self, dict(json.loads(line))))

        self.name, self.is_done = name, False  # A node that has done its work may end.
        super().__init__(
            [interpreter.executable, "-P", "-m", NODE_MODULE, role],
            {**ENGINE_VARIABLES, **os.environ, **interpreter.variables_with({}), "HF_HUB_OFFLINE": "1"},
            on_output=lambda line: nodes.on_output(f"{name}: {line}"),
            on_exit=lambda how: nodes.messages.put((self, {"ended": how})),
            on_message=receive,
        )

    def configure(self, **config: object) -> None:
        self.send(json.dumps(config).encode())


class SwarmNodes:
    def __init__(self, interpreter: Interpreter, timeout: float, on_output: Callable[[str], object]) -> None:
        self.interpreter, self._timeout, self.on_output = interpreter, timeout, on_output
        self.messages: SimpleQueue[tuple[SwarmNode, Message]] = SimpleQueue()
        self._nodes: list[SwarmNode] = []

    def start(self, role: str, name: str, interpreter: Interpreter | None = None) -> SwarmNode:
        """It does its slow imports at once, and then waits to be configured."""
        self._nodes.append(node := SwarmNode(role, name, self, interpreter or self.interpreter))
        return node

    def next_report(self, timeout: float | None = None) -> tuple[SwarmNode, Message]:
        while (report := self.messages.get(timeout=timeout))[0].is_done:
            pass
        return report

    def next_progress(self) -> tuple[SwarmNode, Message]:
        """Raises LoadFailed if a node fails, or if none reports anything within the timeout."""
        try:
            node, message = self.next_report(self._timeout)
        except Empty:
            stall = f"no progress for {self._timeout:g} s (option.model_loading_timeout); --verbose shows more"
            raise LoadFailed(stall) from None
        if "error" in message:
            raise LoadFailed(f"{node.name}: {message['error']}")
        if "ended" in message:
            raise LoadFailed("\n".join([f"{node.name} {message['ended']}", *node.last_lines]))
        return node, message

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        for node in self._nodes:
            node.close_stdin()
        for node in self._nodes:
            node.wait(SHUTDOWN_TIMEOUT)
            node.kill()
            node.wait()
