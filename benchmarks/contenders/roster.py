"""Every contender, by the name that the command line and the report use."""

from collections.abc import Callable

from benchmarks.checkpoint import Checkpoint
from benchmarks.contenders import generate, llama_cpp, openvino, rollserve
from benchmarks.contenders.base import Contender
from benchmarks.workspace import Workspace

OURS = "rollserve"

PREPARE: dict[str, Callable[[Workspace, Checkpoint], Contender]] = {
    OURS: rollserve.prepare,
    "openvino": openvino.prepare,
    "llama.cpp": llama_cpp.prepare,
    "generate": generate.prepare,
}

LABELS = {OURS: "rollserve", "openvino": "OpenVINO GenAI", "llama.cpp": "llama.cpp", "generate": "generate()"}
