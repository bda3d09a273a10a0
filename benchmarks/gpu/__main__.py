"""Times rollserve on one GPU beside its own torch kernels and `generate()`: `python -m benchmarks.gpu`."""

import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import click
import torch
import transformers

from benchmarks.checkpoint import ModelFolder
from benchmarks.contenders import rollserve
from benchmarks.drivers.static_batches import StaticBatches
from benchmarks.gpu.figures import Answer
from benchmarks.gpu.random_llama import SHAPES, save_random
from benchmarks.harness import check_token_counts
from benchmarks.prompts import load_vocabulary
from benchmarks.workspace import BenchmarkError, Workspace
from rollserve.client.stats import summarize
from rollserve.client.workloads import WORKLOADS, WordList, Workload

DEFAULT_SHAPES = ("SmolLM2-135M", "Llama-3-8B")
CONTENDERS = ("rollserve", "torch-kernels", "generate")
_WARM_UP = Workload("warm-up", clients=16, requests=16, own_tokens=(32, 160), new_tokens=(4, 8))


@contextmanager
def _running(name: str, workspace: Workspace, checkpoint: ModelFolder) -> Iterator[Answer]:
    if name == "generate":
        yield StaticBatches(str(checkpoint.folder), torch.bfloat16, "cuda").answer
        return
    # A machine without a C compiler is where a user gets the torch kernels.
    no_compiler = {"CC": shutil.which("false") or "", "TRITON_CACHE_DIR": str(workspace.root / "empty")}
    variables, expected = ({}, "CUDA graphs") if name == "rollserve" else (no_compiler, "torch kernels on cuda")
    server = rollserve.prepare(name, (rollserve.NO_SPECULATION, "option.enforce_eager=false"), workspace, checkpoint)
    with mock.patch.dict(os.environ, variables):
        server.start()
    try:
        server.wait_until_loaded()
        log = server.log.read_text()
        click.echo(log, err=True)
        if f", {expected}" not in log:
            raise BenchmarkError(f"the server did not load with {expected}")
        yield server.answer
    finally:
        server.stop()


def _tokens_per_second(answer: Answer, workload: Workload, vocabulary: WordList, seed: int) -> float:
    requests = workload.draw(vocabulary, seed)
    traces = answer(requests, workload.clients)
    check_token_counts(requests, traces)
    return summarize(traces).tokens_per_second


def _measure(name: str, workspace: Workspace, checkpoint: ModelFolder, rounds: int) -> str:
    vocabulary, began = load_vocabulary(checkpoint.tokenizer_file), time.monotonic()
    torch.cuda.empty_cache()
    with _running(name, workspace, checkpoint) as answer:
        cells = [f"ready in {time.monotonic() - began:.0f} s"]
        _tokens_per_second(answer, _WARM_UP, vocabulary, 0)
        for workload in WORKLOADS.values():
            rates = [_tokens_per_second(answer, workload, vocabulary, seed) for seed in range(rounds)]
            cells.append(f"{workload.name} {statistics.median(rates):.0f} ({min(rates):.0f}-{max(rates):.0f})")
    return ", ".join(cells)


@click.command(context_settings={"show_default": True})
@click.option("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="A Hub name or a local folder.")
@click.option("--shape", "shapes", multiple=True, default=DEFAULT_SHAPES, type=click.Choice(list(SHAPES)))
@click.option("--contender", "contenders", multiple=True, default=CONTENDERS, type=click.Choice(CONTENDERS))
@click.option("--rounds", default=5, type=click.IntRange(min=1), help="Of each workload, for rollserve.")
@click.option("--peer-rounds", default=1, type=click.IntRange(min=1), help="The same for the others, which are slow.")
def main(tokenizer: str, shapes: Sequence[str], contenders: Sequence[str], rounds: int, peer_rounds: int) -> None:
    """Print each workload's output tokens per second: the median, the lowest and the highest."""
    if not torch.cuda.is_available():
        raise click.ClickException(f"torch {torch.__version__} finds no GPU")
    click.echo(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, transformers {transformers.__version__}")
    for shape in shapes:
        with tempfile.TemporaryDirectory() as scratch:
            workspace, folder = Workspace(Path(scratch)), Path(scratch, "model")
            save_random(SHAPES[shape], transformers.AutoTokenizer.from_pretrained(tokenizer), folder)
            for name in contenders:
                turns = rounds if name == "rollserve" else peer_rounds
                click.echo(f"{shape}, {name}: {_measure(name, workspace, ModelFolder(shape, folder), turns)}")


if __name__ == "__main__":
    main()
