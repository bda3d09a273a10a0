"""OpenVINO GenAI, on 16-bit weights exported by optimum-intel."""

import json
from collections.abc import Mapping
from pathlib import Path

from benchmarks.checkpoint import Checkpoint
from benchmarks.contenders.base import Contender
from benchmarks.contenders.library import Library
from benchmarks.peer_environment import PeerEnvironment, pinned
from benchmarks.workspace import Command, Workspace

_EXPORT = "export openvino --task text-generation-with-past --weight-format fp16"

# No one scheduler is best throughout: chunked prefill leads on mixed and unchunked on prefix, so both compete.
_CACHE = {"enable_prefix_caching": True, "cache_size": 1}
CHUNKED = {**_CACHE, "dynamic_split_fuse": True, "max_num_batched_tokens": 256}
UNCHUNKED = {**_CACHE, "dynamic_split_fuse": False, "max_num_batched_tokens": 2048}


def prepare(scheduling: Mapping[str, int], workspace: Workspace, checkpoint: Checkpoint) -> Contender:
    peers = PeerEnvironment.prepare(workspace)

    def export(folder: Path) -> None:
        command: Command = [peers.program("optimum-cli"), *_EXPORT.split(), "--model", checkpoint.folder, folder]
        peers.run("openvino-export", command)

    recipe = "\n".join([pinned("openvino"), pinned("optimum-intel"), _EXPORT, checkpoint.fingerprint])
    model = workspace.product(f"models/{checkpoint.short_name}-openvino", recipe, export)
    driver: Command = [peers.python, "-m", "benchmarks.drivers.openvino_pipeline", model, json.dumps(scheduling)]
    return Library(driver, peers.variables, workspace.log("openvino"))
