"""Supervises a child process: its process group, its output and its exit."""

import contextlib
import os
import signal
import subprocess
import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import IO

LAST_LINES = 20
MAX_LINE_BYTES = 8192
DRAIN_TIMEOUT = 1.0  # a descendant that has left the group may hold the output open for ever
# Execs the command, beside a subshell that kills the process group when our end of its stdin closes.
WATCHDOG = 'exec 3<&0; (read _ <&3; kill -s KILL 0) >/dev/null 2>&1 & exec "$@" 3<&- </dev/null'
# For the engine's processes. Libraries would size their thread pools for the whole machine, whose cores we divide.
ENGINE_VARIABLES = {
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


class ChildProcess:
    """Leads its own process group, so Ctrl-C does not reach it and one signal ends all that it has started.

    It must not outlive us. The engine's programs exit when their socket or stdin closes; any other needs `watchdog`.
    The callbacks run on other threads, and `on_exit` once, after the last output. With `on_message`, stdin and stdout
    carry messages, one to a line, and only stderr is output. `clean` may rewrite a line of output, or return "".
    """

    def __init__(
        self,
        command: Sequence[str],
        variables: Mapping[str, str],
        on_output: Callable[[str], object],
        on_exit: Callable[[str], object] = lambda how: None,
        *,
        on_message: Callable[[bytes], object] | None = None,
        clean: Callable[[str], str] = str,
        keep_lines: int = LAST_LINES,
        watchdog: bool = False,
        cwd: Path | None = None,
        pass_fds: Sequence[int] = (),
    ) -> None:
        self.last_lines: deque[str] = deque(maxlen=keep_lines)
        self.status: int | None = None
        self._ended = threading.Event()
        self._popen = popen = subprocess.Popen(
            ["/bin/sh", "-c", WATCHDOG, "sh", *command] if watchdog else command,
            stdin=subprocess.PIPE if watchdog or on_message else subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE if on_message else subprocess.STDOUT,
            env=variables,
            cwd=cwd,
            pass_fds=pass_fds,
            process_group=0,
        )
        self.pid = popen.pid

        def relay(raw: bytes) -> None:
            if line := clean(raw.decode(errors="replace").rstrip()):
                self.last_lines.append(line)
                on_output(line)

        readers = [_start_thread(_read_lines, popen.stderr or popen.stdout, MAX_LINE_BYTES, relay)]
        if on_message:
            readers.append(_start_thread(_read_lines, popen.stdout, -1, on_message))
        _start_thread(self._reap, readers, on_exit)

    def send(self, message: bytes) -> None:
        assert self._popen.stdin
        with contextlib.suppress(BrokenPipeError):  # Its exit is reported anyway.
            self._popen.stdin.write(message + b"\n")
            self._popen.stdin.flush()

    def close_stdin(self) -> None:
        assert self._popen.stdin
        with contextlib.suppress(BrokenPipeError):
            self._popen.stdin.close()

    def wait(self, timeout: float | None = None) -> bool:
        """Whether it has exited, and its output has been read."""
        return self._ended.wait(timeout)

    def kill(self) -> None:
        if self.status is None:  # Later, its id may be another process's.
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal.SIGKILL)

    def _reap(self, readers: list[threading.Thread], on_exit: Callable[[str], object]) -> None:
        status = self._popen.wait()
        self.kill()  # what is left of its group
        self.status = status
        for reader in readers:
            reader.join(DRAIN_TIMEOUT)
        self._ended.set()
        on_exit(describe_exit(status))


def _start_thread(target: Callable[..., None], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=target, args=arguments, daemon=True)
    thread.start()
    return thread


def _read_lines(pipe: IO[bytes], limit: int, on_line: Callable[[bytes], object]) -> None:
    with pipe:
        while line := pipe.readline(limit):
            on_line(line)
