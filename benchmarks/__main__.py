"""The command line."""

import sys
import time
from collections.abc import Callable, Collection
from pathlib import Path

import click
import jsonlines

from benchmarks import docs_page, machine, report
from benchmarks.checkpoint import Checkpoint
from benchmarks.contenders.roster import PREPARE
from benchmarks.errors import BenchmarkError
from benchmarks.results import Results
from benchmarks.rounds import Rounds
from benchmarks.targets import judge
from benchmarks.vocabulary import Vocabulary
from benchmarks.workloads import WORKLOADS
from benchmarks.workspace import REPOSITORY, Workspace

_FOLDER = click.Path(file_okay=False, resolve_path=True, path_type=Path)
_TARGET_MISSED, _RUN_FAILED = 1, 2


def _names_from(known: Collection[str]) -> Callable[[click.Context, click.Parameter, str], list[str]]:
    def parse(_context: click.Context, _parameter: click.Parameter, text: str) -> list[str]:
        chosen = set(text.split(","))
        if unknown := chosen.difference(known):
            raise click.BadParameter(f"{sorted(unknown)} not among {', '.join(known)}")
        return [name for name in known if name in chosen]

    return parse


@click.command(context_settings={"show_default": True})
@click.option("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="A Hub name or a local folder.")
@click.option("--rounds", default=3, type=click.IntRange(min=1), help="Turns that each contender takes.")
@click.option("--contenders", default=",".join(PREPARE), callback=_names_from(PREPARE), help="Comma-separated.")
@click.option("--workloads", default=",".join(WORKLOADS), callback=_names_from(WORKLOADS), help="Comma-separated.")
@click.option("--docs", type=_FOLDER, help="Write the page and chart here. By default a whole run writes to docs/.")
@click.option("--no-docs", is_flag=True, help="Only print the results.")
def main(
    model: str, rounds: int, contenders: list[str], workloads: list[str], docs: Path | None, no_docs: bool
) -> None:
    """Time rollserve against its peers, setting them up in .bench/ on first use.

    Exits with 1 if a target is missed, and with 2 if the run could not be finished.
    """
    if no_docs:
        docs = None
    elif docs is None and (contenders, workloads) == (list(PREPARE), list(WORKLOADS)):
        docs = REPOSITORY / "docs"
    try:
        if docs:
            docs_page.check(docs)
        results = _measure(Checkpoint.fetch(model), rounds, contenders, workloads)
        verdicts = judge(results)
        text = report.render(results, verdicts)
        click.echo(f"\n{text}")
        if docs:
            docs_page.publish(docs, results, text)
    except BenchmarkError as error:
        click.echo(f"Error: {error}", err=True)
        sys.exit(_RUN_FAILED)
    if not all(verdict.met for verdict in verdicts):
        sys.exit(_TARGET_MISSED)


def _measure(checkpoint: Checkpoint, rounds: int, names: list[str], workloads: list[str]) -> Results:
    workspace = Workspace(REPOSITORY / ".bench")
    vocabulary = Vocabulary.load(checkpoint.tokenizer_file)
    contenders = {name: PREPARE[name](workspace, checkpoint) for name in names}
    results = Results(checkpoint.name, checkpoint.weight_bytes, machine.cpu_description(), machine.usable_cores())
    path = workspace.root / "runs" / time.strftime("%Y%m%d-%H%M%S.jsonl")
    path.parent.mkdir(parents=True, exist_ok=True)
    click.echo(f"Raw records go to {path}", err=True)
    with jsonlines.open(path, "w", flush=True) as records:
        records.write({"kind": "run", "model": results.model, "cpu": results.cpu, "cores": results.cores})
        Rounds([WORKLOADS[name] for name in workloads], vocabulary, results, records).run(contenders, rounds)
    return results


if __name__ == "__main__":
    main()
