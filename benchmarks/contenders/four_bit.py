"""The contenders at 4 bits: which weights each one runs, with which settings, and on which workloads."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.checkpoint import ModelFolder
from benchmarks.contenders import conversions, peers, rollserve
from benchmarks.contenders.base import Contender
from benchmarks.contenders.peers import LLAMA_CPP_SPLIT, LLAMA_CPP_UNIFIED, OPENVINO_CHUNKED, OPENVINO_UNCHUNKED
from benchmarks.workspace import Workspace
from rollserve.client import workloads
from rollserve.client.workloads import Workload

PREFILL = Workload("prefill", clients=1, requests=1, own_tokens=(2048, 2048), new_tokens=(1, 1))
LONG_CONTEXT = Workload("long-context", clients=1, requests=1, own_tokens=(4000, 4000), new_tokens=(64, 64))
WORKLOADS = {
    one.name: one for one in (workloads.WORKLOADS["single"], workloads.WORKLOADS["mixed"], PREFILL, LONG_CONTEXT)
}

Q4_0, Q4_K_M, INT4, AWQ, GPTQ = "Q4_0", "Q4_K_M", "int4", "AWQ", "GPTQ"
GGUF_FILES = (Q4_0, Q4_K_M)
ROLLSERVE, LLAMA_CPP, OPENVINO = "rollserve", "llama.cpp", "openvino"
_ENGINE_LABELS = {OPENVINO: "OpenVINO GenAI"}
_GGML_Q8_0 = 8
# With activations rounded in groups as large as the weights', it is half as fast again as with the default.
_OPENVINO_INT8 = {"DYNAMIC_QUANTIZATION_GROUP_SIZE": 128}
# Where the CPU has bfloat16 that is the default, and its attention is slower for one stream.
_OPENVINO_FLOAT32: dict[str, int | str] = {**OPENVINO_CHUNKED, **_OPENVINO_INT8, "INFERENCE_PRECISION_HINT": "f32"}


@dataclass(frozen=True)
class Entry:
    engine: str
    weights: str
    workloads: Collection[str]
    variant: str = ""
    settings: Mapping[str, int | str] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return "-".join(filter(None, [self.engine, self.weights, *self.variant.split()]))

    @property
    def label(self) -> str:
        return ", ".join(filter(None, [_ENGINE_LABELS.get(self.engine, self.engine), self.weights, self.variant]))

    def is_peer_on(self, weights: str) -> bool:
        """llama.cpp is compared on the same file. OpenVINO has a format of its own, and is compared with any."""
        return self.engine == OPENVINO or (self.engine, self.weights) == (LLAMA_CPP, weights)

    def source(self, workspace: Workspace, checkpoint: ModelFolder) -> Path:
        """The file or folder that it loads."""
        if self.engine == OPENVINO:
            return conversions.openvino_folder(self.weights, workspace, checkpoint)
        if self.weights in GGUF_FILES:
            return conversions.gguf_file(self.weights, workspace, checkpoint)
        if self.weights == INT4:
            return checkpoint.folder
        return conversions.auto_round_folder(self.weights, workspace, checkpoint)

    def prepare(self, workspace: Workspace, checkpoint: ModelFolder) -> Contender:
        if self.engine == ROLLSERVE:
            options = [rollserve.NO_SPECULATION, *(f"option.{key}={value}" for key, value in self.settings.items())]
            return rollserve.serving(self.source(workspace, checkpoint), self.name, options, workspace)
        prepare = peers.prepare_openvino if self.engine == OPENVINO else peers.prepare_llama_cpp
        return prepare(self.weights, self.settings, workspace, checkpoint)


_SHORT, _LONG = ("single", "mixed", PREFILL.name), (LONG_CONTEXT.name,)
# One is bound by reading the weights and the other by arithmetic. mixed, which is slow to run, lies between them.
_EXTREMES = ("single", PREFILL.name)
INT8_CACHE = Entry(ROLLSERVE, Q4_0, _LONG, "int8 cache", {"kv_cache_dtype": "int8"})
_ENTRIES = [
    Entry(ROLLSERVE, Q4_0, _SHORT),
    INT8_CACHE,
    Entry(ROLLSERVE, Q4_K_M, _SHORT),
    Entry(ROLLSERVE, INT4, _EXTREMES, settings={"quantize": "int4"}),
    Entry(ROLLSERVE, AWQ, _EXTREMES),
    Entry(ROLLSERVE, GPTQ, _EXTREMES),
    Entry(OPENVINO, INT4, _SHORT + _LONG, "", _OPENVINO_FLOAT32 | {"KV_CACHE_PRECISION": "u8"}),
    Entry(OPENVINO, INT4, ("single", "mixed", *_LONG), "f16 cache", _OPENVINO_FLOAT32),
    Entry(OPENVINO, INT4, ("mixed", PREFILL.name), "unchunked", OPENVINO_UNCHUNKED | _OPENVINO_INT8),
    Entry(LLAMA_CPP, Q4_0, _SHORT + _LONG, "", LLAMA_CPP_SPLIT),
    Entry(LLAMA_CPP, Q4_0, _EXTREMES, "flash attention", LLAMA_CPP_UNIFIED),
    # Values in q8_0 need flash attention, which on a CPU then loses more than they gain.
    Entry(LLAMA_CPP, Q4_0, _LONG, "q8_0 keys", LLAMA_CPP_SPLIT | {"type_k": _GGML_Q8_0}),
    Entry(LLAMA_CPP, Q4_K_M, _SHORT, "", LLAMA_CPP_SPLIT),
    Entry(LLAMA_CPP, Q4_K_M, _EXTREMES, "flash attention", LLAMA_CPP_UNIFIED),
]
ENTRIES = {entry.name: entry for entry in _ENTRIES}
LABELS = {name: entry.label for name, entry in ENTRIES.items()}


def ours(weights: str) -> str:
    return f"{ROLLSERVE}-{weights}"
