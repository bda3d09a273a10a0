"""llama.cpp, as llama-cpp-python installs it, on 16-bit weights."""

import json
from collections.abc import Mapping
from pathlib import Path

from benchmarks import machine
from benchmarks.checkpoint import Checkpoint
from benchmarks.contenders.base import Contender
from benchmarks.contenders.library import Library
from benchmarks.peer_environment import PeerEnvironment, pinned
from benchmarks.workspace import REPOSITORY, Command, Workspace

# Which is faster depends on the workload and the CPU, so both are timed.
SPLIT_CACHE = {"kv_unified": False, "flash_attn_type": 0}
UNIFIED_CACHE = {"kv_unified": True, "flash_attn_type": 1}


def prepare(tuning: Mapping[str, int], workspace: Workspace, checkpoint: Checkpoint) -> Contender:
    peers, script = PeerEnvironment.prepare(workspace), REPOSITORY / "benchmarks/drivers/write_gguf.py"
    # With bfloat16 instructions, that format is faster than float16 on batches and level with it on one request.
    precision = "bf16" if "avx512_bf16" in machine.vector_extensions() else "f16"

    def convert(folder: Path) -> None:
        peers.run("gguf-convert", [peers.python, script, checkpoint.folder, folder / f"{precision}.gguf", precision])

    recipe = f"{pinned('gguf')}\n{checkpoint.fingerprint}"
    weights = workspace.product(f"models/{checkpoint.short_name}-gguf-{precision}", recipe, convert)
    threads = dict.fromkeys(("n_threads", "n_threads_batch"), machine.usable_cores())
    arguments: Command = [weights / f"{precision}.gguf", checkpoint.tokenizer_file, json.dumps({**tuning, **threads})]
    driver: Command = [peers.python, "-m", "benchmarks.drivers.llama_cpp_batches", *arguments]
    return Library(driver, peers.variables, workspace.log("llama-cpp"))
