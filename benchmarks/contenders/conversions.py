"""A checkpoint in each contender's format, written by that format's own tool and kept in the workspace."""

from pathlib import Path

from benchmarks.checkpoint import GgufFolder, ModelFolder
from benchmarks.contenders.environment import PeerEnvironment, pinned
from benchmarks.workspace import Command, Workspace

_GGUF_CONTENTS = "weights, tokenizer and chat template"  # Part of a recipe: change it with what write_gguf writes.
_OPENVINO_EXPORT = "export openvino --task text-generation-with-past --weight-format"
# Symmetric codes run a little faster than the default, which has zero points.
_OPENVINO_FORMATS = {"f16": "fp16", "int4": "int4 --group-size 128 --ratio 1.0 --sym"}


def gguf_file(kind: str, workspace: Workspace, checkpoint: ModelFolder) -> Path:
    """`kind` is f16, bf16, or one of llama.cpp's file types, such as Q4_K_M."""
    if isinstance(checkpoint, GgufFolder):
        return checkpoint.file
    peers, name = PeerEnvironment.prepare(workspace), f"{kind}.gguf"

    def convert(folder: Path) -> None:
        script: Command = [peers.python, "-m", "benchmarks.drivers.write_gguf"]
        peers.run("gguf-convert", [*script, checkpoint.folder, folder / name, kind])

    def quantize(folder: Path) -> None:
        script: Command = [peers.python, "-m", "benchmarks.drivers.llama_cpp.quantize"]
        peers.run("gguf-quantize", [*script, gguf_file("f16", workspace, checkpoint), folder / name, kind])

    recipe = "\n".join([pinned("gguf"), pinned("llama-cpp-python"), _GGUF_CONTENTS, checkpoint.fingerprint])
    make = convert if kind in ("f16", "bf16") else quantize
    return workspace.cached_folder(f"models/{checkpoint.short_name}-gguf-{kind}", recipe, make) / name


def openvino_folder(kind: str, workspace: Workspace, checkpoint: ModelFolder) -> Path:
    peers, arguments = PeerEnvironment.prepare(workspace), f"{_OPENVINO_EXPORT} {_OPENVINO_FORMATS[kind]}"

    def export(folder: Path) -> None:
        command: Command = [peers.program("optimum-cli"), *arguments.split(), "--model", checkpoint.folder, folder]
        peers.run("openvino-export", command)

    recipe = "\n".join([pinned("openvino"), pinned("optimum-intel"), arguments, checkpoint.fingerprint])
    return workspace.cached_folder(f"models/{checkpoint.short_name}-openvino-{kind}", recipe, export)


def auto_round_folder(kind: str, workspace: Workspace, checkpoint: ModelFolder) -> Path:
    """`kind` is AWQ or GPTQ."""
    peers = PeerEnvironment.prepare(workspace)

    def write(folder: Path) -> None:
        peers.run("auto-round", [peers.python, "-m", "benchmarks.drivers.write_int4", checkpoint.folder, folder, kind])

    recipe = f"{pinned('auto-round')}\n{checkpoint.fingerprint}"
    return workspace.cached_folder(f"models/{checkpoint.short_name}-{kind}", recipe, write)
