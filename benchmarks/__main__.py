"""The command line."""

import signal
import sys
import time
from collections.abc import Callable, Collection
from pathlib import Path

import click
from click.core import ParameterSource

from benchmarks import docs_page, machine, report
from benchmarks.contenders.roster import LABELS, PEERS
from benchmarks.errors import BenchmarkError
from benchmarks.programme import PARTS, USUAL_PARTS, perform
from benchmarks.results import Failure, Machine, Results
from benchmarks.stage import Run
from benchmarks.targets import judge
from benchmarks.workspace import REPOSITORY, Workspace
from rollserve.client.workloads import WORKLOADS

SMALL, LARGE = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
FLAT = "openai-community/gpt2,EleutherAI/pythia-70m"
_FOLDER = click.Path(file_okay=False, resolve_path=True, path_type=Path)
_RECORDS = click.Path(exists=True, dir_okay=False, path_type=Path)
_TARGET_MISSED, _RUN_FAILED = 1, 2
_NARROWING = ("parts", "models", "flat_models", "reference", "contenders", "workloads", "rounds")


def _names_from(known: Collection[str] | None) -> Callable[[click.Context, click.Parameter, str], list[str]]:
    def parse(_context: click.Context, _parameter: click.Parameter, text: str) -> list[str]:
        chosen = dict.fromkeys(filter(None, text.split(",")))
        if known and (unknown := chosen.keys() - known):
            raise click.BadParameter(f"{sorted(unknown)} not among {', '.join(known)}")
        return [name for name in known or chosen if name in chosen]

    return parse


@click.command(context_settings={"show_default": True})
@click.option("--parts", default=",".join(USUAL_PARTS), callback=_names_from(PARTS), help="Also: ranks.")
@click.option("--models", default=f"{SMALL},{LARGE}", callback=_names_from(None), help="Hub names or local folders.")
@click.option("--flat-models", default=FLAT, callback=_names_from(None), help="For the part `flat`, without targets.")
@click.option("--reference", default=SMALL, help="The one model for generate() and growth; it drafts for the others.")
@click.option("--contenders", default=",".join(LABELS), callback=_names_from(LABELS), help="For speed and flat.")
@click.option("--workloads", default=",".join(WORKLOADS), callback=_names_from(WORKLOADS), help="For speed and flat.")
@click.option("--rounds", default=3, type=click.IntRange(min=1), help="Turns that each contender takes.")
@click.option("--flat-rounds", default=1, type=click.IntRange(min=1), help="The same, for flat.")
@click.option("--workspace", type=_FOLDER, help="For the peers, the logs and the records.  [default: .bench]")
@click.option(
    "--render", type=_RECORDS, multiple=True, help="Use these records, and measure nothing. A later file wins."
)
@click.option("--docs", type=_FOLDER, help="Write the page and chart here. A whole run and --render write to docs/.")
@click.option("--no-docs", is_flag=True, help="Only print the results.")
def main(
    parts: list[str],
    models: list[str],
    flat_models: list[str],
    reference: str,
    contenders: list[str],
    workloads: list[str],
    rounds: int,
    flat_rounds: int,
    workspace: Path | None,
    render: tuple[Path, ...],
    docs: Path | None,
    no_docs: bool,
) -> None:
    """Measure rollserve against its targets and its peers, setting those up on first use. Lists are comma-separated.

    Exits with 1 if a target is missed, and with 2 if a part failed. A peer that cannot run a model is only reported.
    """
    source_of = click.get_current_context().get_parameter_source
    if no_docs:
        docs = None
    elif docs is None and all(source_of(name) is ParameterSource.DEFAULT for name in _NARROWING):
        docs = REPOSITORY / "docs"
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the contenders are stopped too
    try:
        if docs:
            docs_page.check(docs)
        if render:
            results = Results.read(render)
        else:
            place = Workspace(workspace or REPOSITORY / ".bench")
            results = _begin(place)
            run = Run(place, results, rounds, contenders, [WORKLOADS[name] for name in workloads], reference)
            perform(run, parts, models, flat_models, flat_rounds)
            click.echo(f"To print this again: python -m benchmarks --render {results.file}", err=True)
        text = report.render(results)
        click.echo(f"\n{text}")
        if docs:
            docs_page.publish(docs, results, text)
    except BenchmarkError as error:
        click.echo(f"Error: {error}", err=True)
        sys.exit(_RUN_FAILED)
    if any(failure.contender not in PEERS for failure in results.all(Failure)):
        sys.exit(_RUN_FAILED)
    if not all(verdict.met for verdict in judge(results)):
        sys.exit(_TARGET_MISSED)


def _begin(workspace: Workspace) -> Results:
    file = workspace.root / "runs" / time.strftime("%Y%m%d-%H%M%S.jsonl")
    file.parent.mkdir(parents=True, exist_ok=True)
    click.echo(f"Raw records go to {file}", err=True)
    results = Results(file=file)
    results.add(Machine(machine.cpu_description(), machine.usable_cores(), machine.cache_bytes()))
    return results


if __name__ == "__main__":
    main()
