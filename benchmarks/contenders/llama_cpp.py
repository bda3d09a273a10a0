"""llama.cpp's own server. Its Python binding cannot batch, so that would be no fair peer."""

from pathlib import Path

from benchmarks import drivers, machine
from benchmarks.checkpoint import Checkpoint
from benchmarks.contenders.base import Contender, Description
from benchmarks.contenders.http_server import HOST, MODEL_NAME, HttpServer
from benchmarks.contenders.llama_cpp_build import build_server, fetch_source
from benchmarks.peer_environment import LLAMA_CPP_CARRIER, PeerEnvironment, pinned
from benchmarks.workspace import Command, Workspace

# Batches ran much faster on one KV buffer for all slots than on one each.
_TUNING = "--parallel 16 --ctx-size 12288 --kv-unified --cont-batching --flash-attn on --cache-prompt"


def prepare(workspace: Workspace, checkpoint: Checkpoint) -> Contender:
    peers = PeerEnvironment.prepare(workspace)
    server = build_server(peers)
    # With bfloat16 instructions, that format is faster than float16 on batches and level with it on one request.
    precision = "bf16" if "avx512_bf16" in machine.vector_extensions() else "f16"
    weights = _convert(peers, checkpoint, precision)
    tuning = f"{_TUNING} --threads {machine.usable_cores()}"

    def command(port: int) -> Command:
        serving = ["--host", HOST, "--port", str(port), "--alias", MODEL_NAME, "--offline", "--no-ui"]
        return [server, "--model", weights, *serving, *tuning.split()]

    description = Description(
        version=f"the source in {pinned(LLAMA_CPP_CARRIER).replace('==', ' ')}",
        settings=f"`llama-server` built for this CPU, over HTTP; {precision} weights; `{tuning}`",
    )
    return HttpServer(command, "/health", description, workspace.log("llama-cpp"))


def _convert(peers: PeerEnvironment, checkpoint: Checkpoint, precision: str) -> Path:
    converter: Command = [peers.python, Path(drivers.__file__).with_name("gguf_converter.py"), fetch_source(peers)]

    def convert(folder: Path) -> None:
        output: Command = ["--outtype", precision, "--outfile", folder / "model.gguf"]
        peers.run("llama-cpp-convert", [*converter, checkpoint.folder, *output])

    recipe = f"{pinned(LLAMA_CPP_CARRIER)}\n{checkpoint.fingerprint}"
    return peers.workspace.product(f"models/{checkpoint.short_name}-gguf-{precision}", recipe, convert) / "model.gguf"
