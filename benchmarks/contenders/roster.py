"""Every contender, by the name that the command line and the report use."""

from collections.abc import Callable
from functools import partial

from benchmarks.checkpoint import Checkpoint
from benchmarks.contenders import generate, llama_cpp, openvino, rollserve
from benchmarks.contenders.base import Contender
from benchmarks.workspace import Workspace

OURS = "rollserve"

PREPARE: dict[str, Callable[[Workspace, Checkpoint], Contender]] = {
    OURS: rollserve.prepare,
    "openvino": partial(openvino.prepare, openvino.CHUNKED),
    "openvino-unchunked": partial(openvino.prepare, openvino.UNCHUNKED),
    "llama.cpp": llama_cpp.prepare,
    "generate": generate.prepare,
}

LABELS = {
    OURS: "rollserve",
    "openvino": "OpenVINO GenAI",
    "openvino-unchunked": "OpenVINO GenAI, unchunked",
    "llama.cpp": "llama.cpp",
    "generate": "generate()",
}
