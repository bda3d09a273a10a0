"""The engines that rollserve is compared with: OpenVINO GenAI, llama.cpp and transformers' `generate()`."""

import json
import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from benchmarks import machine
from benchmarks.checkpoint import ModelFolder
from benchmarks.contenders.base import Contender
from benchmarks.contenders.library import Library
from benchmarks.workspace import REPOSITORY, Command, Workspace

_REQUIREMENTS = Path(__file__).with_name("requirements-peers.txt")
_EXPORT = "export openvino --task text-generation-with-past --weight-format fp16"

# Which settings are fastest depends on the workload and the CPU, so each engine is timed with two sets.
_CACHE = {"enable_prefix_caching": True, "cache_size": 1}
OPENVINO_CHUNKED = {**_CACHE, "dynamic_split_fuse": True, "max_num_batched_tokens": 256}
OPENVINO_UNCHUNKED = {**_CACHE, "dynamic_split_fuse": False, "max_num_batched_tokens": 2048}
LLAMA_CPP_SPLIT = {"kv_unified": False, "flash_attn_type": 0}
LLAMA_CPP_UNIFIED = {"kv_unified": True, "flash_attn_type": 1}


@dataclass(frozen=True)
class PeerEnvironment:
    """A virtual environment for the peers, whose pins conflict with rollserve's."""

    workspace: Workspace
    folder: Path

    @classmethod
    def prepare(cls, workspace: Workspace) -> "PeerEnvironment":
        packages = _requirements()
        # A virtual environment's scripts hold its absolute path, and llama.cpp is compiled for one kind of CPU.
        recipe = "\n".join([sys.version, str(workspace.root), machine.cpu_description(), *packages])
        folder = workspace.cached_folder("peers", recipe, lambda folder: cls(workspace, folder)._install(packages))
        return cls(workspace, folder)

    @property
    def python(self) -> Path:
        return self.program("python")

    @property
    def variables(self) -> dict[str, str]:
        return {
            "PATH": f"{self.folder / 'bin'}{os.pathsep}{os.environ.get('PATH', os.defpath)}",
            # OpenVINO's tools report usage by default. Their `opt_in_out` script reports the opt-out itself and
            # writes to the home folder; this variable does neither.
            "OPENVINO_TELEMETRY_OPTOUT": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            # The peers get the checkpoint as a local folder.
            "HF_HUB_OFFLINE": "1",
        }

    def program(self, name: str) -> Path:
        return self.folder / "bin" / name

    def run(self, step: str, command: Command) -> None:
        self.workspace.run(step, command, self.variables)

    def _install(self, packages: list[str]) -> None:
        pip: Command = [self.python, "-m", "pip"]
        self.run("peers-venv", [sys.executable, "-m", "venv", self.folder])
        # Alone and first, so that the resolver never tries other releases of torch, at gigabytes each.
        self.run("peers-torch", [*pip, "install", pinned("torch")])
        # A wheel from pip's cache could have been compiled for another CPU, and would be no fair peer.
        self.run("peers-install", [*pip, "install", "--no-cache-dir", "--no-binary", "llama-cpp-python", *packages])
        # Text models do not need it, and its import fails beside a CPU-only torch.
        self.run("peers-torchvision", [*pip, "uninstall", "--yes", "torchvision"])


def pinned(package: str) -> str:
    """The package's line in the requirements file, such as `torch==2.13.0`."""
    return next(line for line in _requirements() if line.startswith(f"{package}=="))


def _requirements() -> list[str]:
    return [line for line in _REQUIREMENTS.read_text().splitlines() if line and not line.startswith("#")]


def prepare_openvino(scheduling: Mapping[str, int], workspace: Workspace, checkpoint: ModelFolder) -> Contender:
    peers = PeerEnvironment.prepare(workspace)

    def export(folder: Path) -> None:
        command: Command = [peers.program("optimum-cli"), *_EXPORT.split(), "--model", checkpoint.folder, folder]
        peers.run("openvino-export", command)

    recipe = "\n".join([pinned("openvino"), pinned("optimum-intel"), _EXPORT, checkpoint.fingerprint])
    model = workspace.cached_folder(f"models/{checkpoint.short_name}-openvino", recipe, export)
    driver: Command = [peers.python, "-m", "benchmarks.drivers.openvino_pipeline", model, json.dumps(scheduling)]
    return Library(driver, peers.variables, workspace.log("openvino"))


def prepare_llama_cpp(tuning: Mapping[str, int], workspace: Workspace, checkpoint: ModelFolder) -> Contender:
    peers, script = PeerEnvironment.prepare(workspace), REPOSITORY / "benchmarks/drivers/write_gguf.py"
    # With bfloat16 instructions, that format is faster than float16 on batches and level with it on one request.
    precision = "bf16" if "avx512_bf16" in machine.vector_extensions() else "f16"

    def convert(folder: Path) -> None:
        peers.run("gguf-convert", [peers.python, script, checkpoint.folder, folder / f"{precision}.gguf", precision])

    recipe = f"{pinned('gguf')}\n{checkpoint.fingerprint}"
    weights = workspace.cached_folder(f"models/{checkpoint.short_name}-gguf-{precision}", recipe, convert)
    threads = dict.fromkeys(("n_threads", "n_threads_batch"), machine.usable_cores())
    arguments: Command = [weights / f"{precision}.gguf", checkpoint.tokenizer_file, json.dumps({**tuning, **threads})]
    driver: Command = [peers.python, "-m", "benchmarks.drivers.llama_cpp_batches", *arguments]
    return Library(driver, peers.variables, workspace.log("llama-cpp"))


def prepare_generate(workspace: Workspace, checkpoint: ModelFolder) -> Contender:
    driver: Command = [sys.executable, "-m", "benchmarks.drivers.static_batches", checkpoint.folder]
    return Library(driver, {}, workspace.log("generate"))
