"""The caller's side: starts the server's process, waits for its word, and ends it."""

import contextlib
import json
import logging
import os
import queue
import signal
import sys
import time
import warnings
from collections.abc import Mapping
from typing import Any, Self

import psutil

from ..processes import ChildProcess

log = logging.getLogger("rollserve.local")

KEPT_LINES = 10_000
LINES_IN_ERROR = 20
GRACE = 5.0  # seconds past `shutdown_timeout`, after which it is killed
POLL_INTERVAL = 0.02


class StartError(RuntimeError):
    """The server did not become ready. The message gives the cause, and `log` all that it wrote."""

    def __init__(self, cause: str, log: str = "") -> None:
        super().__init__(cause)
        self.log = log


class LocalServer:
    """What `serve` returns. It runs until `close`, the end of its `with` block, or the end of this process."""

    url: str
    management_url: str
    models: list[str]  # the names by which requests choose them

    def __init__(self, request: Mapping[str, object], timeout: float | None) -> None:
        self._owner = os.getpid()
        self._patience = 0.0  # Until it is ready, there is no request to wait for.
        replies: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
        self._process = ChildProcess(
            [sys.executable, "-P", "-m", f"{__package__}.child", str(self._owner)],
            os.environ,
            lambda line: log.info("%s", line),
            lambda how: replies.put({"exit": how}),
            on_message=lambda line: replies.put(json.loads(line)),
            keep_lines=KEPT_LINES,
        )
        try:
            self._process.send(json.dumps(request).encode())  # Keys must not show among a process's arguments.
            self._await_ready(replies, timeout)
        except BaseException:
            self.close()
            raise

    def _await_ready(self, replies: "queue.SimpleQueue[dict[str, Any]]", timeout: float | None) -> None:
        try:
            reply = replies.get(timeout=timeout)
        except queue.Empty:
            raise StartError(f"the server was not ready within {timeout:g} s{self._last_words()}", self.log) from None
        if "error" in reply:
            self._process.wait(GRACE)  # for the rest of its log
            raise StartError(reply["error"], self.log)
        if "exit" in reply:
            raise StartError(f"the server {reply['exit']} before it was ready{self._last_words()}", self.log)
        self.url, self.management_url, self.models = reply["urls"][0], reply["urls"][-1], reply["models"]
        self._patience = reply["shutdown_timeout"] + GRACE
        for text in reply["warnings"]:
            warnings.warn(text, stacklevel=4)

    def _last_words(self) -> str:
        lines = self.log.splitlines()[-LINES_IN_ERROR:]
        return "\n".join(["; its log ends:", *lines]) if lines else ""

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def log(self) -> str:
        """Its latest lines."""
        return "\n".join(self._process.last_lines.copy())

    def close(self) -> None:
        """Lets running requests finish, and returns when the server and all that it has started are gone."""
        if os.getpid() != self._owner:  # A fork has a copy of this object, but the server is not its own.
            return
        family: list[psutil.Process] = []
        try:
            with contextlib.suppress(psutil.Error):
                if self._process.status is None:
                    server = psutil.Process(self.pid)
                    family = server.children(recursive=True)
                    server.send_signal(signal.SIGTERM)
                    if not self._process.wait(self._patience):
                        family += server.children(recursive=True)
        finally:  # also after Ctrl-C
            self._process.kill()
            for process in family:
                with contextlib.suppress(psutil.Error):
                    process.kill()
            self._process.close_stdin()
            self._process.wait(GRACE)
            _wait_until_dead(family)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is KeyboardInterrupt:
            self._patience = 0.0
        self.close()

    def __repr__(self) -> str:
        state = f"at {self.url}" if self._process.status is None else "stopped"
        return f"<rollserve server of {', '.join(self.models)}, {state}>"


def _wait_until_dead(processes: list[psutil.Process]) -> None:
    """A zombie counts as dead: in a container there may be nobody to reap it."""
    deadline = time.monotonic() + GRACE
    for process in processes:
        with contextlib.suppress(psutil.Error):
            while process.is_running() and process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                time.sleep(POLL_INTERVAL)


def _as_text(key: object, value: object) -> str:
    """As a properties file would have it."""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, str | int | float | os.PathLike):
        return str(os.fspath(value) if isinstance(value, os.PathLike) else value)
    if isinstance(value, list | tuple):
        return ",".join(_as_text(key, item) for item in value)
    raise TypeError(f"{key} must be text, a number, a boolean, a path or a list of them, not {type(value).__name__}")


def _entries(settings: Mapping[str, object] | None) -> dict[str, str]:
    return {str(key): _as_text(key, value) for key, value in (settings or {}).items() if value is not None}


def serve(
    model: str | os.PathLike[str],
    *more_models: str | os.PathLike[str],
    settings: Mapping[str, object] | None = None,
    model_settings: Mapping[str, object] | None = None,
    timeout: float | None = None,
) -> LocalServer:
    """Starts a server on a free port of 127.0.0.1, and returns once its models can serve.

    A model is what `rollserve serve -m` takes: a path, a hub id or a URL, perhaps with `name=` before it.
    `settings` has the keys of config.properties. `model_settings` has those of serving.properties, and wins over
    each model's own. Raises StartError if one is wrong, if a model does not load, or after `timeout` seconds.
    """
    models = []
    for one in (model, *more_models):
        if not isinstance(one, str | os.PathLike):
            raise TypeError(f"a model is a path, a hub id or a URL, not {type(one).__name__}; save it to a directory")
        if one == "":
            raise ValueError("a model is a path, a hub id or a URL, not an empty string")
        models.append(one if isinstance(one, str) else os.path.abspath(one))
    if timeout is not None and not timeout > 0:
        raise ValueError(f"timeout must be positive, or None, not {timeout}")
    request = {"models": models, "settings": _entries(settings), "model_settings": _entries(model_settings)}
    return LocalServer(request, timeout)
