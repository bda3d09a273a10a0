"""`python -m benchmarks.variants ranks|int8|speculation`: rollserve beside itself, alternated. Prints a table."""

import statistics
from collections import defaultdict
from typing import NamedTuple

import click

from benchmarks import machine, natural
from benchmarks.checkpoint import Checkpoint
from benchmarks.contenders import rollserve
from benchmarks.memory import process_tree
from benchmarks.rounds import check_token_counts, running_order
from benchmarks.stats import summarize
from benchmarks.traffic import Request
from benchmarks.vocabulary import Vocabulary
from benchmarks.workloads import FIRST_TOKEN, WARM_UP, WORKLOADS
from benchmarks.workspace import REPOSITORY, Workspace

OFF = rollserve.NO_SPECULATION
NATURAL = {"editing": natural.editing, "chat": natural.chat}


class Comparison(NamedTuple):
    variants: dict[str, tuple[str, ...]]
    workloads: tuple[str, ...] = ("single", "mixed")


COMPARISONS = {
    "ranks": Comparison(
        {f"{n} rank(s)": (OFF, "engine=DeepSpeed", f"option.tensor_parallel_degree={n}") for n in (1, 2)}
    ),
    "int8": Comparison({"16-bit": (OFF,), "int8": (OFF, "option.quantize=int8")}),
    "speculation": Comparison({"no speculation": (OFF,), "lookup": ()}, tuple(NATURAL)),
}


def _worker_megabytes(server: int) -> list[float]:
    """Without mapped files: every process shares the pages of its libraries."""
    ranks = [process for process in process_tree(server) if "rollserve_engine.worker" in process.cmdline()]
    sizes = [rank.memory_info() for rank in sorted(ranks, key=lambda rank: rank.create_time())]
    return [(size.rss - getattr(size, "shared", 0)) / 1e6 for size in sizes]


def _draw(name: str, checkpoint: Checkpoint, vocabulary: Vocabulary, seed: int) -> tuple[list[Request], int]:
    if name in NATURAL:
        return NATURAL[name](checkpoint), 1
    return WORKLOADS[name].draw(vocabulary, seed), WORKLOADS[name].clients


def _take_turn(
    checkpoint: Checkpoint, options: tuple[str, ...], workloads: tuple[str, ...], seed: int
) -> tuple[list[float], list[float]]:
    """Each process's memory after the first token, and each workload's tokens/s."""
    server = rollserve.prepare(Workspace(REPOSITORY / ".bench"), checkpoint, options)
    vocabulary, speeds = Vocabulary.load(checkpoint.tokenizer_file), []
    pid = server.start()
    try:
        server.wait_until_loaded()
        server.answer(FIRST_TOKEN.draw(vocabulary, seed), FIRST_TOKEN.clients)
        memory = _worker_megabytes(pid)
        server.answer(WARM_UP.draw(vocabulary, seed), WARM_UP.clients)
        for name in workloads:
            requests, clients = _draw(name, checkpoint, vocabulary, seed)
            check_token_counts(requests, traces := server.answer(requests, clients))
            speeds.append(summarize(traces).tokens_per_second)
    finally:
        server.stop()
    return memory, speeds


def _medians(rows: list[list[float]]) -> list[str]:
    return [f"{statistics.median(column):.0f}" for column in zip(*rows, strict=True)]


@click.command()
@click.argument("what", type=click.Choice(list(COMPARISONS)))
@click.option("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", show_default=True)
@click.option("--draft", help="For speculation: also try this draft model.")
@click.option("--rounds", default=3, show_default=True)
def main(what: str, model: str, draft: str | None, rounds: int) -> None:
    (variants, workloads), checkpoint, turns = COMPARISONS[what], Checkpoint.fetch(model), defaultdict(list)
    if draft:
        variants = variants | {"lookup and a draft model": (f"option.speculative_draft_model={draft}",)}
    for seed, name in running_order(list(variants), rounds):
        turns[name].append(_take_turn(checkpoint, variants[name], workloads, seed))
    click.echo(f"{checkpoint.name}; {machine.cpu_description()}, {machine.usable_cores()} cores; {rounds} round(s)\n")
    header = ["", "Own memory, MB", *(f"{name}, tokens/s" for name in workloads)]
    click.echo(f"| {' | '.join(header)} |\n{'|---' * len(header)}|")
    for name, results in turns.items():
        memory, speeds = (_medians(list(rows)) for rows in zip(*results, strict=True))
        click.echo(f"| {name} | {', '.join(memory)} | {' | '.join(speeds)} |")


if __name__ == "__main__":
    main()
