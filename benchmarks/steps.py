"""`python -m benchmarks.steps`: the batcher's step times, in process, where HTTP would drown small differences."""

import random
import statistics
import time
from itertools import count

import click
import torch

from benchmarks import machine
from benchmarks.checkpoint import Checkpoint
from rollserve_engine.backends.huggingface.backend import HuggingFaceBackend
from rollserve_engine.generation.batcher import Batcher
from rollserve_engine.protocol.messages import Generate, Load, Parameters

GREEDY = Parameters(10_000, ignore_eos=True)
SAMPLED = Parameters(10_000, ignore_eos=True, temperature=0.8, top_p=0.9, repetition_penalty=1.1)
BATCH, STREAMS, LONG_PROMPT, STEPS, ROUNDS = 16, 8, 2000, 40, 3


class Bench:
    def __init__(self, checkpoint: Checkpoint) -> None:
        request = Load(str(checkpoint.folder), 32, machine.usable_cores(), speculative_length=0)
        self._batcher = Batcher(HuggingFaceBackend.load(request, lambda progress: None), request.max_batch_size)
        self._chance, self._ids = random.Random(0), count()

    def step(self) -> float:
        started = time.perf_counter()
        self._batcher.run(self._batcher.schedule())
        self._batcher.take_events()
        return time.perf_counter() - started

    def read(self, prompts: int, length: int, parameters: Parameters) -> list[float]:
        """Adds requests, and gives the time of each step until all have their first token."""
        vocabulary, times = range(self._batcher.backend.capacity.vocabulary_size), []
        for _ in range(prompts):
            self._batcher.add(Generate(next(self._ids), self._chance.choices(vocabulary, k=length), parameters))
        while any(len(job.sequence.tokens) == job.prompt_length for job in self._batcher.jobs.values()):
            times.append(self.step())
        return times

    def steady(self, streams: int, parameters: Parameters) -> float:
        """The median step of that many new streams, which are left running."""
        self.clear()
        self.read(streams, 64, parameters)
        return statistics.median(self.step() for _ in range(STEPS))

    def clear(self) -> None:
        for job_id in list(self._batcher.jobs):
            self._batcher.cancel(job_id)


def _long_prompt(bench: Bench) -> tuple[float, float]:
    bench.clear()
    alone = sum(bench.read(1, LONG_PROMPT, GREEDY))
    before = bench.steady(STREAMS, GREEDY)
    gaps = bench.read(1, LONG_PROMPT, GREEDY)
    return max(gaps) / before, sum(gaps) / alone


@click.command()
@click.option("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", show_default=True)
def main(model: str) -> None:
    with torch.inference_mode():
        bench = Bench(Checkpoint.fetch(model))
        sampling = [bench.steady(BATCH, SAMPLED) / bench.steady(BATCH, GREEDY) for _ in range(3 * ROUNDS)]
        gaps, waits = zip(*(_long_prompt(bench) for _ in range(ROUNDS)), strict=True)
    rows = {
        f"A step of {BATCH} with temperature, top-p and a repetition penalty, against greedy": sampling,
        f"The longest gap of {STREAMS} streams beside a {LONG_PROMPT}-token prompt, against their median before": gaps,
        "That prompt's first token, against its time alone": waits,
    }
    click.echo(f"{model}; {machine.cpu_description()}, {machine.usable_cores()} cores\n\n| | Median ratio |\n|---|---|")
    for name, ratios in rows.items():
        click.echo(f"| {name} | {statistics.median(ratios):.2f} |")


if __name__ == "__main__":
    main()
