"""rollserve as a user meets it: the `serve` command, a model store and HTTP."""

import json
import sys
from collections.abc import Sequence
from dataclasses import replace
from importlib import metadata
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from benchmarks.checkpoint import ModelFolder
from benchmarks.contenders.base import Description
from benchmarks.contenders.http_server import LOAD_SECONDS, MODEL_NAME, HttpServer
from benchmarks.workspace import Command, Workspace

# Random words make a model repeat itself, which would flatter speculation.
NO_SPECULATION = "option.speculative_length=0"


class Rollserve(HttpServer):
    def __init__(self, name: str, properties: Sequence[str], settings: str, workspace: Workspace) -> None:
        model = workspace.root / "stores" / name / MODEL_NAME

        def command(port: int) -> Command:
            model.mkdir(parents=True, exist_ok=True)
            (model / "serving.properties").write_text("\n".join(properties) + "\n", encoding="utf-8")
            return [sys.executable, "-m", "rollserve", "serve", "-s", model.parent, "--port", str(port)]

        super().__init__(command, "/ping", Description(_version(), f"over HTTP; {settings}"), workspace.log(name))
        # So that each load is a first one, and no spare process does its imports while a workload is timed.
        self.variables = {"SERVING_PACKED_CACHE_SIZE_MB": "0", "SERVING_SPARE_PROCESS": "false"}

    def wait_until_loaded(self, seconds: float = LOAD_SECONDS) -> Description:
        description = super().wait_until_loaded(seconds)
        groups = json.loads(self.read(f"/models/{MODEL_NAME}"))[0]["models"][0]["workerGroups"]
        return replace(description, backend=groups[0]["workers"][0]["backend"])

    def gauge(self, name: str) -> float:
        (family,) = text_string_to_metric_families(self.read(f"/metrics?name%5B%5D={name}").decode())
        return float(sum(sample.value for sample in family.samples))


def prepare(name: str, options: Sequence[str], workspace: Workspace, checkpoint: ModelFolder) -> Rollserve:
    # The peers' weights are converted to 16 bits too.
    precision = ["option.dtype=fp16"] if checkpoint.is_float32 else []
    return serving(checkpoint.folder, name, [*precision, *options], workspace)


def serving(model: Path, name: str, options: Sequence[str], workspace: Workspace) -> Rollserve:
    properties = [f"option.model_id={model}", "option.rolling_batch=auto", *options]
    settings = ", ".join(f"`{option}`" for option in options) or "default settings"
    return Rollserve(name, properties, settings, workspace)


def _version() -> str:
    try:
        own = metadata.version("rollserve")
    except metadata.PackageNotFoundError:
        own = "working tree"
    return f"{own}, torch {metadata.version('torch')}"
