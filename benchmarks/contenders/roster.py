"""Every contender, by the name that the command line and the records use."""

from collections.abc import Callable
from functools import partial

from benchmarks.checkpoint import Checkpoint
from benchmarks.contenders import generate, llama_cpp, openvino, rollserve
from benchmarks.contenders.base import Contender
from benchmarks.contenders.rollserve import NO_SPECULATION
from benchmarks.workspace import Workspace

OURS, INT8, DEFAULTS, DRAFTED = "rollserve", "rollserve-int8", "rollserve-defaults", "rollserve-draft"
FLAT, UNCHUNKED, GENERATE = "rollserve-flat", "openvino-unchunked", "generate"
RANKS = {f"rollserve-ranks-{count}": count for count in (1, 2)}

Prepare = Callable[[Workspace, Checkpoint], Contender]

PEERS: dict[str, Prepare] = {
    "openvino": partial(openvino.prepare, openvino.CHUNKED),
    UNCHUNKED: partial(openvino.prepare, openvino.UNCHUNKED),
    "llama.cpp": partial(llama_cpp.prepare, llama_cpp.SPLIT_CACHE),
    "llama.cpp-unified": partial(llama_cpp.prepare, llama_cpp.UNIFIED_CACHE),
    GENERATE: generate.prepare,
}
OUR_OPTIONS = {
    OURS: [NO_SPECULATION],
    INT8: [NO_SPECULATION, "option.quantize=int8"],
    FLAT: [NO_SPECULATION, "option.runner=flat"],
    DEFAULTS: [],
    **{name: [NO_SPECULATION, "engine=DeepSpeed", f"option.tensor_parallel_degree={n}"] for name, n in RANKS.items()},
}
PREPARE: dict[str, Prepare] = PEERS | {
    name: partial(rollserve.prepare, name, options) for name, options in OUR_OPTIONS.items()
}

# Those that are timed on the workloads.
LABELS = {
    OURS: "rollserve",
    INT8: "rollserve, int8",
    FLAT: "rollserve, flat runner",
    "openvino": "OpenVINO GenAI",
    UNCHUNKED: "OpenVINO GenAI, unchunked",
    "llama.cpp": "llama.cpp",
    "llama.cpp-unified": "llama.cpp, unified cache",
    GENERATE: "generate()",
}


def engine_of(peer: str) -> str:
    return peer.partition("-")[0]
