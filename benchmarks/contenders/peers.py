"""The engines that rollserve is compared with: OpenVINO GenAI, llama.cpp and transformers' `generate()`."""

import json
import sys
from collections.abc import Mapping
from pathlib import Path

from benchmarks import machine
from benchmarks.checkpoint import ModelFolder
from benchmarks.contenders.base import Contender
from benchmarks.contenders.conversions import gguf_file, openvino_folder
from benchmarks.contenders.environment import PeerEnvironment
from benchmarks.contenders.library import Library
from benchmarks.workspace import Command, Workspace

Settings = Mapping[str, int | str]

# Which settings are fastest depends on the workload and the CPU, so each engine is timed with several sets.
# OpenVINO's names in capitals are properties of the device, and the others are the scheduler's.
_CACHE = {"enable_prefix_caching": True, "cache_size": 1}
OPENVINO_CHUNKED = {**_CACHE, "dynamic_split_fuse": True, "max_num_batched_tokens": 256}
OPENVINO_UNCHUNKED = {**_CACHE, "dynamic_split_fuse": False, "max_num_batched_tokens": 2048}
LLAMA_CPP_SPLIT = {"kv_unified": False, "flash_attn_type": 0, "n_ubatch": 512}
LLAMA_CPP_UNIFIED = {"kv_unified": True, "flash_attn_type": 1, "n_ubatch": 512}


def prepare_openvino(kind: str, settings: Settings, workspace: Workspace, checkpoint: ModelFolder) -> Contender:
    peers, model = PeerEnvironment.prepare(workspace), openvino_folder(kind, workspace, checkpoint)
    driver: Command = [peers.python, "-m", "benchmarks.drivers.openvino_pipeline", model, kind, json.dumps(settings)]
    return Library(driver, peers.variables, workspace.log("openvino"))


def prepare_llama_cpp(kind: str | None, settings: Settings, workspace: Workspace, checkpoint: ModelFolder) -> Contender:
    """With no `kind` of GGUF file, it gets the 16-bit one that suits this CPU."""
    # With bfloat16 instructions, that format is faster than float16 on batches and level with it on one request.
    kind = kind or ("bf16" if "avx512_bf16" in machine.vector_extensions() else "f16")
    peers, weights = PeerEnvironment.prepare(workspace), gguf_file(kind, workspace, checkpoint)
    arguments: Command = [weights, checkpoint.tokenizer_file, _with_threads(settings)]
    driver: Command = [peers.python, "-m", "benchmarks.drivers.llama_cpp.batches", *arguments]
    return Library(driver, peers.variables, workspace.log("llama-cpp"))


def write_llama_cpp_logits(weights: Path, workspace: Workspace, passages: Path, logits: Path) -> None:
    peers = PeerEnvironment.prepare(workspace)
    script: Command = [peers.python, "-m", "benchmarks.drivers.logits.of_llama_cpp"]
    peers.run("llama-cpp-logits", [*script, weights, _with_threads(LLAMA_CPP_SPLIT), passages, logits])


def _with_threads(settings: Settings) -> str:
    return json.dumps({**settings, **dict.fromkeys(("n_threads", "n_threads_batch"), machine.usable_cores())})


def prepare_generate(workspace: Workspace, checkpoint: ModelFolder) -> Contender:
    driver: Command = [sys.executable, "-m", "benchmarks.drivers.static_batches", checkpoint.folder]
    return Library(driver, {}, workspace.log("generate"))
