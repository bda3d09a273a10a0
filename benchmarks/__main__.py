"""The command line."""

import random
import re
import signal
import sys
import time
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path

import click
from click.core import ParameterSource

from benchmarks import machine
from benchmarks.checkpoint import ModelFolder
from benchmarks.contenders import four_bit
from benchmarks.contenders.http_server import RunningServer
from benchmarks.contenders.registry import LABELS, NAMED_PEER, Prepare, is_peer
from benchmarks.harness import Run
from benchmarks.parts.families.models import FAMILIES
from benchmarks.records import Failure, MachineRecord, RunRecords
from benchmarks.reporting import page, tables
from benchmarks.reporting.targets import judge
from benchmarks.suite import PARTS, run_suite
from benchmarks.workspace import REPOSITORY, BenchmarkError, Workspace
from rollserve.client.endpoint import Endpoint
from rollserve.client.http import ClientError
from rollserve.client.workloads import WORKLOADS

SMALL, LARGE = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
FOUR_BIT = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
FLAT = "openai-community/gpt2,EleutherAI/pythia-70m"
_CONTENDERS, _WORKLOADS = [*four_bit.LABELS, *LABELS], WORKLOADS | four_bit.WORKLOADS
QUICK = {
    "parts": "limits,4-bit",
    "contenders": "rollserve-Q4_0,llama.cpp-Q4_0,openvino-int4",
    "workloads": "single,mixed,prefill",
    "rounds": 1,
}
_FOLDER = click.Path(file_okay=False, resolve_path=True, path_type=Path)
_RECORDS = click.Path(exists=True, dir_okay=False, path_type=Path)
_TARGET_MISSED, _RUN_FAILED = 1, 2
# A run that changes any of these is not the whole benchmark, so it leaves the docs alone.
_MODEL_OPTIONS = ("models", "flat_models", "four_bit_model", "families", "reference")
_SCOPE_OPTIONS = ("parts", *_MODEL_OPTIONS, "contenders", "peers", "workloads", "rounds")


def _names_from(known: Collection[str] | None) -> Callable[[click.Context, click.Parameter, str], list[str]]:
    def parse(_context: click.Context, _parameter: click.Parameter, text: str) -> list[str]:
        chosen = dict.fromkeys(filter(None, text.split(",")))
        if known and (unknown := chosen.keys() - known):
            raise click.BadParameter(f"{sorted(unknown)} not among {', '.join(known)}")
        return [name for name in known or chosen if name in chosen]

    return parse


def _peer_urls(_context: click.Context, _parameter: click.Parameter, texts: tuple[str, ...]) -> dict[str, str]:
    urls = {}
    for name, _, url in (text.partition("=") for text in texts):
        if not url or not re.fullmatch(r"[\w.-]+", name) or NAMED_PEER + name in urls:
            raise click.BadParameter("give each peer as NAME=URL, with a name of its own, such as vllm=127.0.0.1:8000")
        try:
            Endpoint(url)
        except ClientError as error:
            raise click.BadParameter(str(error)) from error
        urls[NAMED_PEER + name] = url
    return urls


def _take_quick_defaults(context: click.Context, _parameter: click.Parameter, quick: bool) -> None:
    if quick:
        context.default_map = dict(QUICK)


def _connect(url: str, models: list[str], _workspace: Workspace, checkpoint: ModelFolder) -> RunningServer:
    return RunningServer(url, checkpoint, any_name=models == [checkpoint.name])


@click.command(context_settings={"show_default": True})
@click.option(
    "--quick",
    is_flag=True,
    is_eager=True,
    expose_value=False,
    callback=_take_quick_defaults,
    help="Only the headline: one round on a Q4_0 file. Other options still apply.",
)
@click.option("--parts", default=",".join(PARTS), callback=_names_from(PARTS))
@click.option("--models", default=f"{SMALL},{LARGE}", callback=_names_from(None), help="Hub names or local folders.")
@click.option("--flat-models", default=FLAT, callback=_names_from(None), help="For the part `flat`, without targets.")
@click.option(
    "--four-bit-model", default=FOUR_BIT, help="For `4-bit`, `divergence`, `restarts`, `fairness` and `ranks`."
)
@click.option("--families", default=",".join(FAMILIES), callback=_names_from(FAMILIES), help="For the part `families`.")
@click.option("--reference", default=SMALL, help="The one model for generate() and growth; it drafts for the others.")
@click.option("--contenders", default=",".join(_CONTENDERS), callback=_names_from(_CONTENDERS))
@click.option("--peer", "peers", multiple=True, callback=_peer_urls, help="NAME=URL of a running server. Repeatable.")
@click.option("--workloads", default=",".join(_WORKLOADS), callback=_names_from(_WORKLOADS))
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
    four_bit_model: str,
    families: list[str],
    reference: str,
    contenders: list[str],
    peers: dict[str, str],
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
    elif docs is None and all(source_of(name) is ParameterSource.DEFAULT for name in _SCOPE_OPTIONS):
        docs = REPOSITORY / "docs"
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the contenders are stopped too
    try:
        if docs:
            page.check(docs)
        if render:
            results = RunRecords.read(render)
        else:
            place = Workspace(workspace or REPOSITORY / ".bench")
            results = _begin(place)
            named: dict[str, Prepare] = {name: partial(_connect, url, models) for name, url in peers.items()}
            # A named server outlives the run, so its prefix cache may hold the last run's prompts.
            seed = random.randrange(1 << 32) if named else 0
            chosen = [_WORKLOADS[name] for name in workloads]
            run = Run(place, results, rounds, [*contenders, *named], chosen, reference, named, seed)
            run_suite(
                run, parts, models, flat_models, flat_rounds, four_bit_model, [FAMILIES[name] for name in families]
            )
            click.echo(f"To print this again: python -m benchmarks --render {results.file}", err=True)
        text = tables.render(results)
        click.echo(f"\n{text}")
        if docs:
            page.publish(docs, results, text)
    except BenchmarkError as error:
        click.echo(f"Error: {error}", err=True)
        sys.exit(_RUN_FAILED)
    if not all(is_peer(failure.contender) for failure in results.all(Failure)):
        sys.exit(_RUN_FAILED)
    if not all(verdict.met for verdict in judge(results)):
        sys.exit(_TARGET_MISSED)


def _begin(workspace: Workspace) -> RunRecords:
    file = workspace.root / "runs" / time.strftime("%Y%m%d-%H%M%S.jsonl")
    file.parent.mkdir(parents=True, exist_ok=True)
    click.echo(f"Raw records go to {file}", err=True)
    results = RunRecords(file=file)
    results.add(MachineRecord(machine.cpu_description(), machine.usable_cores(), machine.cache_bytes()))
    return results


if __name__ == "__main__":
    main()
