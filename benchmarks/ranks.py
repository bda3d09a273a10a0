"""`python -m benchmarks.ranks`: DeepSpeed on one rank and on two, alternated. Prints a Markdown table."""

import statistics
from collections import defaultdict

import click

from benchmarks import machine
from benchmarks.checkpoint import Checkpoint
from benchmarks.contenders import rollserve
from benchmarks.memory import process_tree
from benchmarks.rounds import check_token_counts
from benchmarks.stats import summarize
from benchmarks.vocabulary import Vocabulary
from benchmarks.workloads import FIRST_TOKEN, WARM_UP, WORKLOADS
from benchmarks.workspace import REPOSITORY, Workspace

TIMED = ("single", "mixed")


def _rank_megabytes(server: int) -> list[float]:
    """Private memory: the ranks share their libraries' pages."""
    ranks = [process for process in process_tree(server) if "rollserve_engine.worker" in process.cmdline()]
    return [rank.memory_full_info().uss / 1e6 for rank in sorted(ranks, key=lambda rank: rank.create_time())]


def _take_turn(checkpoint: Checkpoint, ranks: int, seed: int) -> tuple[list[float], list[float]]:
    """Each rank's memory after the first token, and each workload's tokens/s."""
    engine = ("engine=DeepSpeed", f"option.tensor_parallel_degree={ranks}")
    server = rollserve.prepare(Workspace(REPOSITORY / ".bench"), checkpoint, engine)
    vocabulary, speeds = Vocabulary.load(checkpoint.tokenizer_file), []
    pid = server.start()
    try:
        server.wait_until_loaded()
        server.answer(FIRST_TOKEN.draw(vocabulary, seed), FIRST_TOKEN.clients)
        memory = _rank_megabytes(pid)
        server.answer(WARM_UP.draw(vocabulary, seed), WARM_UP.clients)
        for workload in (WORKLOADS[name] for name in TIMED):
            requests = workload.draw(vocabulary, seed)
            check_token_counts(requests, traces := server.answer(requests, workload.clients))
            speeds.append(summarize(traces).tokens_per_second)
    finally:
        server.stop()
    return memory, speeds


def _medians(rows: list[list[float]]) -> list[str]:
    return [f"{statistics.median(column):.0f}" for column in zip(*rows, strict=True)]


@click.command()
@click.option("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", show_default=True)
@click.option("--rounds", default=3, show_default=True)
def main(model: str, rounds: int) -> None:
    checkpoint, turns = Checkpoint.fetch(model), defaultdict(list)
    for seed in range(rounds):
        for ranks in (1, 2):
            turns[ranks].append(_take_turn(checkpoint, ranks, seed))
    click.echo(f"{checkpoint.name}; {machine.cpu_description()}, {machine.usable_cores()} cores; {rounds} round(s)\n")
    click.echo("| Ranks | Private memory of each, MB | single, tokens/s | mixed, tokens/s |\n|---|---|---|---|")
    for ranks, results in turns.items():
        memory, speeds = (_medians(list(rows)) for rows in zip(*results, strict=True))
        click.echo(f"| {ranks} | {', '.join(memory)} | {' | '.join(speeds)} |")


if __name__ == "__main__":
    main()
