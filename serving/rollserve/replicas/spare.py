"""A process that has done its imports, and waits to become the next worker."""

from collections.abc import Callable, Mapping
from functools import partial

from rollserve_engine.protocol.config import Preload
from rollserve_engine.protocol.frames import encode

from .process import WorkerProcess, log_output


class Spare:
    def __init__(self, executable: str, variables: Mapping[str, str]) -> None:
        self._kind = executable, variables
        self._on_output: Callable[[str], object] = partial(log_output, "spare process")
        self._on_exit: Callable[[str], object] = lambda how: self._process.socket.close()
        self._process = WorkerProcess(
            executable, lambda line: self._on_output(line), variables, lambda how: self._on_exit(how)
        )
        self._process.socket.sendall(encode([Preload()]))

    @property
    def is_alive(self) -> bool:
        return self._process.status is None

    def suits(self, executable: str, variables: Mapping[str, str]) -> bool:
        return self.is_alive and self._kind == (executable, variables)

    def take(self, on_output: Callable[[str], object], on_exit: Callable[[str], object]) -> WorkerProcess:
        self._on_output, self._on_exit = on_output, on_exit
        return self._process

    def stop(self) -> None:
        self._process.kill()
