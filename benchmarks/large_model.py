"""Serve a model that fits in memory only at 4 bits: Pythia-12B's shape, with random weights of 16 bits."""

import json
import shutil
import signal
import tempfile
import time
from itertools import groupby
from pathlib import Path

import click
import numpy
import psutil
import torch
import transformers
from safetensors.numpy import save_file

from benchmarks.contenders import rollserve
from benchmarks.contenders.processes import PeakMemory, resident_bytes
from benchmarks.harness import check_token_counts, speed_figures
from benchmarks.prompts import load_vocabulary
from benchmarks.workspace import REPOSITORY, BenchmarkError, Workspace
from rollserve.client.workloads import Workload

PYTHIA_12B = {"hidden_size": 5120, "num_hidden_layers": 36, "num_attention_heads": 40, "vocab_size": 50688}
TOKENIZER = "EleutherAI/pythia-70m"  # Every Pythia has the same one.
STREAM = Workload("stream", clients=1, requests=1, own_tokens=(32, 32), new_tokens=(32, 32))
_OPTIONS = ["option.quantize=int4", rollserve.NO_SPECULATION]
_LOAD_SECONDS = 3600
_SAMPLE_SECONDS = 0.25
_GIGABYTE = 1e9


def write_checkpoint(folder: Path, config: transformers.PreTrainedConfig) -> int:
    """A file for each layer, so that little is in memory at once. Returns the bytes of the weights."""
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    parameters = dict(model.named_parameters())
    size = 2 * sum(parameter.numel() for parameter in parameters.values())
    if size > (free := shutil.disk_usage(folder).free):
        raise BenchmarkError(f"the model takes {size / _GIGABYTE:.0f} GB, and {folder} has {free / _GIGABYTE:.0f} free")
    # Drawing every weight would take minutes, so each matrix is a window on one row of random numbers.
    rng, largest = numpy.random.default_rng(0), max(parameter.numel() for parameter in parameters.values())
    pool = torch.randn(largest * 9 // 8, generator=torch.Generator().manual_seed(0))
    numbers = pool.div_(config.hidden_size**0.5).half().numpy()

    def fill(name: str) -> numpy.ndarray:
        shape, count = tuple(parameters[name].shape), parameters[name].numel()
        if len(shape) == 1:
            return numpy.full(shape, name.endswith(".weight"), numpy.float16)  # A norm's weights, or a bias.
        return numbers[rng.integers(len(numbers) - count + 1) :][:count].reshape(shape)

    files: dict[str, str] = {}
    for number, (_, names) in enumerate(groupby(parameters, lambda name: name.split(".")[:3])):
        tensors, file = {name: fill(name) for name in names}, f"model-{number:05}.safetensors"
        save_file(tensors, folder / file, {"format": "pt"})
        files |= dict.fromkeys(tensors, file)
    index = {"metadata": {"total_size": size}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    config.architectures, config.dtype = [type(model).__name__], torch.float16
    config.save_pretrained(folder)
    return size


def serve(folder: Path, workspace: Workspace) -> None:
    server = rollserve.serving(folder, "rollserve-large", _OPTIONS, workspace)
    requests, began = STREAM.draw(load_vocabulary(folder / "tokenizer.json"), 0), time.monotonic()
    server.start()
    try:
        with PeakMemory(server.pid, _SAMPLE_SECONDS) as peak:
            description = server.wait_until_loaded(_LOAD_SECONDS)
            click.echo(f"Loaded in {time.monotonic() - began:.0f} s as: {description.backend}")
            check_token_counts(requests, traces := server.answer(requests, STREAM.clients))
        figures = speed_figures(traces)
        click.echo(
            f"Streamed {traces[0].new_tokens} tokens: the first after {figures['first_token_p50']:.1f} s, "
            f"then {1 / figures['per_token_p50']:.2f} a second\n"
            f"Memory: {peak.bytes / _GIGABYTE:.2f} GB at most and {resident_bytes(server.pid) / _GIGABYTE:.2f} now, "
            f"of this machine's {psutil.virtual_memory().total / _GIGABYTE:.1f}"
        )
    finally:
        server.stop()


@click.command(context_settings={"show_default": True})
@click.option("--layers", default=PYTHIA_12B["num_hidden_layers"], type=click.IntRange(min=1))
@click.option("--heads", default=PYTHIA_12B["num_attention_heads"], type=click.IntRange(min=1), help="Each 128 wide.")
@click.option(
    "--workspace",
    type=click.Path(file_okay=False, resolve_path=True, path_type=Path),
    help="For the log, and for the model while this runs.  [default: .bench]",
)
def main(layers: int, heads: int, workspace: Path | None) -> None:
    """Write a random model of Pythia-12B's shape (24 GB), stream from it with option.quantize=int4, and delete it."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the model is deleted then too
    width = heads * PYTHIA_12B["hidden_size"] // PYTHIA_12B["num_attention_heads"]
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_attention_heads": heads}
    config = transformers.AutoConfig.from_pretrained(TOKENIZER, **PYTHIA_12B | sizes | {"num_hidden_layers": layers})
    place = Workspace(workspace or REPOSITORY / ".bench")
    place.root.mkdir(parents=True, exist_ok=True)
    try:
        with tempfile.TemporaryDirectory(prefix="large-model-", dir=place.root) as folder:
            began = time.monotonic()
            transformers.AutoTokenizer.from_pretrained(TOKENIZER).save_pretrained(folder)
            size = write_checkpoint(Path(folder), config)
            click.echo(f"Wrote {size / _GIGABYTE:.2f} GB in {time.monotonic() - began:.0f} s")
            serve(Path(folder), place)
    except BenchmarkError as error:
        raise click.ClickException(str(error)) from error


if __name__ == "__main__":
    main()
