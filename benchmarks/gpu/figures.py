"""`python -m benchmarks.gpu.figures STEP SHAPE FOLDER` takes one step of `make gpu-check`'s measurements.

It adds each figure to FOLDER/figures.jsonl as soon as it has it. Without a GPU the steps run on the CPU.
"""

import json
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import torch

from benchmarks.contenders import rollserve
from benchmarks.drivers.static_batches import StaticBatches
from benchmarks.gpu.random_llama import DEVICE, SHAPES, Shape, made_up_tokenizer, save_random
from benchmarks.prompts import load_vocabulary
from benchmarks.workspace import BenchmarkError, Workspace
from rollserve.client.stats import Speed, Trace, summarize
from rollserve.client.workloads import BenchRequest, Workload

Answer = Callable[[Sequence[BenchRequest], int], list[Trace]]
Figures = Iterator[tuple[str, float | str]]

CLIENTS, PROMPTS = 64, 16
PROMPT_TOKENS, NEW_TOKENS = (2048, 128) if DEVICE == "cuda" else (64, 8)  # A rehearsal's figures are not used.
WARM_UP = Workload("warm-up", clients=CLIENTS, requests=CLIENTS, own_tokens=(32, 160), new_tokens=(2, 4))
STREAM = Workload("stream", clients=1, requests=3, own_tokens=(32, 32), new_tokens=(NEW_TOKENS, NEW_TOKENS))
CROWD = Workload("crowd", CLIENTS, 2 * CLIENTS, own_tokens=(32, 160), new_tokens=(NEW_TOKENS // 4, NEW_TOKENS))
LONG_PROMPTS = Workload("prompts", 4, PROMPTS, own_tokens=(PROMPT_TOKENS, PROMPT_TOKENS), new_tokens=(1, 1))
GRAPHS = "option.enforce_eager=false"


def _seconds(run: Callable[[], object]) -> float:
    """The median of a few runs, each of ten calls."""
    times = []
    for _ in range(6):
        began = time.perf_counter()
        for _ in range(10):
            run()
        if DEVICE == "cuda":
            torch.cuda.synchronize()
        times.append((time.perf_counter() - began) / 10)
    return statistics.median(times[1:])


def limits(shape: Shape, folder: Path) -> Figures:
    side, has_bfloat16 = 2 * shape.hidden_size, DEVICE == "cpu" or torch.cuda.get_device_capability() >= (8, 0)
    source = torch.randn(8 * side * side, device=DEVICE)
    yield "bandwidth", 2 * source.nbytes / _seconds(partial(torch.empty_like(source).copy_, source))
    a, b = torch.randn(2, side, side, device=DEVICE, dtype=torch.bfloat16 if has_bfloat16 else torch.float16)
    yield "matrix rate", 2 * side**3 / _seconds(partial(torch.mm, a, b))


def checkpoints(shape: Shape, folder: Path) -> Figures:
    tokenizer = made_up_tokenizer(shape)
    save_random(shape, tokenizer, folder / "16-bit")
    save_random(shape, tokenizer, folder / "4-bit", four_bit=True)
    yield "bytes for a token", 2 * (shape.layer_weights + shape.head_weights)
    yield "operations for a prompt token", 2 * shape.layer_weights


def _timer(answer: Answer, model: Path) -> Callable[[Workload], Speed]:
    words = load_vocabulary(model / "tokenizer.json")

    def run(workload: Workload) -> Speed:
        traces = answer(requests := workload.draw(words, 0), workload.clients)
        if sum(trace.new_tokens for trace in traces) != sum(request.new_tokens for request in requests):
            raise BenchmarkError(f"the workload {workload.name} got another number of tokens than it asked for")
        return summarize(traces)

    run(WARM_UP)
    return run


@contextmanager
def _serving(model: Path, *options: str) -> Iterator[rollserve.Rollserve]:
    options += rollserve.NO_SPECULATION, f"option.max_rolling_batch_size={CLIENTS}", "load_on_devices=0"
    server = rollserve.serving(model, model.name, options, Workspace(model.parent))
    server.start()
    try:
        yield server
    finally:
        server.stop()
        print(server.log.read_text(errors="replace"))


def served(name: str, weights: str, options: Sequence[str], shape: Shape, folder: Path) -> Figures:
    began = time.monotonic()
    with _serving(folder / weights, *options) as server:
        backend = server.wait_until_loaded().backend or ""
        if DEVICE == "cuda" and "on cuda" not in backend:
            raise BenchmarkError(f"the server has not found the GPU, as when nvidia-smi is missing: {backend}")
        yield f"{name} runs on", backend
        yield f"{name} load", time.monotonic() - began
        run = _timer(server.answer, folder / weights)
        per_token = run(STREAM).per_token
        assert per_token
        yield f"{name} stream", 1 / per_token.p50
        yield f"{name} crowd", run(CROWD).tokens_per_second
        yield f"{name} prompts", PROMPTS * PROMPT_TOKENS / run(LONG_PROMPTS).seconds


def generate(shape: Shape, folder: Path) -> Figures:
    has_bfloat16 = DEVICE == "cuda" and torch.cuda.get_device_capability() >= (8, 0)
    dtype = torch.bfloat16 if has_bfloat16 else torch.float16 if DEVICE == "cuda" else torch.float32
    batches = StaticBatches(str(folder / "16-bit"), dtype, DEVICE)
    yield "generate() crowd", _timer(batches.answer, folder / "16-bit")(CROWD).tokens_per_second


STEPS: dict[str, Callable[[Shape, Path], Figures]] = {
    "checkpoints": checkpoints,
    "limits": limits,
    "16-bit": partial(served, "16-bit", "16-bit", [GRAPHS]),
    "generate": generate,
    "4-bit": partial(served, "4-bit", "4-bit", [GRAPHS]),
    "default": partial(served, "default", "16-bit", []),
}


def main(step: str, shape: str, folder: str) -> None:
    for name, value in STEPS[step](SHAPES[shape], Path(folder)):
        with Path(folder, "figures.jsonl").open("a", encoding="utf-8") as file:
            print(json.dumps([name, value]), file=file)


if __name__ == "__main__":
    main(*sys.argv[1:])
