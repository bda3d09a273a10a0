"""rollserve as a user meets it: the `serve` command, a model store and HTTP."""

import sys
from collections.abc import Sequence
from importlib import metadata

from benchmarks.checkpoint import Checkpoint
from benchmarks.contenders.base import Contender, Description
from benchmarks.contenders.http_server import MODEL_NAME, HttpServer
from benchmarks.workspace import Command, Workspace

_OPTIONS = ("option.rolling_batch=auto", "option.max_rolling_batch_size=32")
# Random words make a model repeat itself, which would flatter speculation.
NO_SPECULATION = "option.speculative_length=0"


def prepare(workspace: Workspace, checkpoint: Checkpoint, options: Sequence[str] = (NO_SPECULATION,)) -> Contender:
    store = workspace.root / "store"
    (store / MODEL_NAME).mkdir(parents=True, exist_ok=True)
    properties = [f"option.model_id={checkpoint.folder}", *_OPTIONS, *options]
    (store / MODEL_NAME / "serving.properties").write_text("\n".join(properties) + "\n")

    def command(port: int) -> Command:
        return [sys.executable, "-m", "rollserve", "serve", "-s", store, "--port", str(port)]

    settings = "over HTTP; " + ", ".join(f"`{option}`" for option in (*_OPTIONS, *options))
    return HttpServer(command, "/ping", Description(_version(), settings), workspace.log("rollserve"))


def _version() -> str:
    try:
        own = metadata.version("rollserve")
    except metadata.PackageNotFoundError:
        own = "working tree"
    return f"{own}, torch {metadata.version('torch')}"
