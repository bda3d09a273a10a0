"""The server's process. It reads one request from stdin, and answers on stdout that it is ready, or why it is not."""

import contextlib
import json
import logging
import os
import select
import signal
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
import uvloop

from ..config.findings import Level
from ..config.properties import ConfigError, Entry
from ..config.server import load_server_config
from ..config.settings.model import ModelSettings
from ..config.settings.server import ServerSettings
from ..config.settings.table import attribute, rows
from ..config.variables import PORT_VARIABLE
from ..logs import Sanitizer, secrets_of, start_logging
from ..models.model import Model
from ..server import Server
from ..urls import hide_credentials

SETTINGS, MODEL_SETTINGS = "settings", "model_settings"  # the arguments, as findings name them
DEFAULTS = {"inference_address": "http://127.0.0.1:0", "shutdown_timeout": "5"}
# Their variables are meant for the machine's real server, with which this one would clash.
OWN_KEYS = ("inference_address", "management_address", "load_models", "state_dir")
POLL_INTERVAL = 0.25


def _die_with(caller: int) -> None:
    """Stdin closes when the caller ends, unless a fork of it lives on; then we have another parent."""
    while os.getppid() == caller and not select.select([0], [], [], POLL_INTERVAL)[0]:
        pass
    with contextlib.suppress(psutil.Error):
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                process.kill()
    os.killpg(os.getpid(), signal.SIGKILL)


def _drop_variables(given: dict[str, str]) -> None:
    """A variable beats a flag, but it must not beat an argument."""
    names = {"HF_MODEL_ID", PORT_VARIABLE}
    for key in (*OWN_KEYS, *given):
        for table in (ServerSettings, ModelSettings):
            if name := attribute(table, key):
                row = rows(table)[name]
                names |= {f"SERVING_{spelling.upper()}" for spelling in (row.key, *row.aliases)}
                names |= {*row.variables, *row.overrides}
    for name in names:
        os.environ.pop(name, None)


def _serve(request: dict[str, Any], answer: Callable[..., None]) -> int:
    given = request[SETTINGS]
    if key := next((key for key in given if attribute(ServerSettings, key) == "load_models"), None):
        raise ConfigError(f"{SETTINGS}: {key} cannot be used here", "give the models as arguments")
    _drop_variables(given)
    named = {attribute(ServerSettings, key) for key in given}
    given = {key: value for key, value in DEFAULTS.items() if key not in named} | given
    # No config.properties is read: one that happens to lie here is another server's.
    config = load_server_config(
        Path(os.devnull), [Entry(key, text, SETTINGS) for key, text in given.items()], os.environ
    )
    start_logging(config)
    mask = Sanitizer(secrets_of(config.settings)).mask

    def on_ready(urls: list[str], models: list[Model]) -> None:
        findings = [*config.resolved.findings, *(finding for model in models for finding in model.findings)]
        ours = [one for one in findings if one.level is Level.WARNING and one.origin in (SETTINGS, MODEL_SETTINGS)]
        answer(
            urls=urls,
            models=list(dict.fromkeys(model.name for model in models)),
            warnings=[mask(str(finding)) for finding in dict.fromkeys(ours)],
            shutdown_timeout=config.settings.shutdown_timeout,
        )

    async def run() -> int:
        overrides = [Entry(key, text, MODEL_SETTINGS) for key, text in request[MODEL_SETTINGS].items()]
        server = Server(config, request["models"], watch=False, overrides=overrides, on_ready=on_ready)
        status = await server.run()
        if server.failure:
            answer(error=mask(server.failure))
        return status

    return uvloop.new_event_loop().run_until_complete(run())


def main() -> None:
    if not (line := sys.stdin.buffer.readline()):
        return
    threading.Thread(target=_die_with, args=[int(sys.argv[1])], daemon=True).start()
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # The access log may go to stdout.

    def answer(**fields: object) -> None:
        with contextlib.suppress(BrokenPipeError):
            print(json.dumps(fields), file=answers, flush=True)

    try:
        status = _serve(json.loads(line), answer)
    except ConfigError as error:
        answer(error=hide_credentials(str(error)))
        status = 1
    logging.shutdown()
    os._exit(status)  # Python would wait for the threads of an unfinished download.


if __name__ == "__main__":
    main()
