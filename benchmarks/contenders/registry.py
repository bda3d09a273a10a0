"""Every contender, by the name that the command line and the records use."""

from collections.abc import Callable
from functools import partial

from benchmarks.checkpoint import ModelFolder
from benchmarks.contenders import four_bit, peers, rollserve
from benchmarks.contenders.base import Contender
from benchmarks.contenders.rollserve import NO_SPECULATION
from benchmarks.records import Failure, RunRecords, Sample
from benchmarks.workspace import Workspace

OURS, INT8, DEFAULTS, DRAFTED = "rollserve", "rollserve-int8", "rollserve-defaults", "rollserve-draft"
SELF_DRAFTED = "rollserve-own-draft"
FLAT, UNCHUNKED, GENERATE = "rollserve-flat", "openvino-unchunked", "generate"
NAMED_PEER = "peer:"  # Begins the name of a server that the user gave with --peer.

Prepare = Callable[[Workspace, ModelFolder], Contender]

PEERS: dict[str, Prepare] = {
    "openvino": partial(peers.prepare_openvino, "f16", peers.OPENVINO_CHUNKED),
    UNCHUNKED: partial(peers.prepare_openvino, "f16", peers.OPENVINO_UNCHUNKED),
    "llama.cpp": partial(peers.prepare_llama_cpp, None, peers.LLAMA_CPP_SPLIT),
    "llama.cpp-unified": partial(peers.prepare_llama_cpp, None, peers.LLAMA_CPP_UNIFIED),
    GENERATE: peers.prepare_generate,
}
OUR_OPTIONS = {
    OURS: [NO_SPECULATION],
    INT8: [NO_SPECULATION, "option.quantize=int8"],
    FLAT: [NO_SPECULATION, "option.runner=flat"],
    DEFAULTS: [],
}
PREPARE: dict[str, Prepare] = {
    **PEERS,
    **{name: partial(rollserve.prepare, name, options) for name, options in OUR_OPTIONS.items()},
    **{name: entry.prepare for name, entry in four_bit.ENTRIES.items()},
}

# The contenders that `speed` and `flat` time, with their names in the tables.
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


def is_peer(name: str) -> bool:
    if entry := four_bit.ENTRIES.get(name):
        return entry.engine != four_bit.ROLLSERVE
    return name in PEERS or name.startswith(NAMED_PEER)


def engine_of(peer: str) -> str:
    """The same for all of an engine's sets of settings."""
    return peer if peer.startswith(NAMED_PEER) else peer.partition("-")[0]


def labels(results: RunRecords) -> dict[str, str]:
    """`LABELS`, and the servers that the user named in this run."""
    names = (record.contender for record in results.records if isinstance(record, Sample | Failure))
    return LABELS | {name: name.removeprefix(NAMED_PEER) for name in names if name.startswith(NAMED_PEER)}
