"""`rollserve bench`."""

import contextlib
import json
import random
import re
import resource
from dataclasses import asdict, astuple, replace
from typing import TYPE_CHECKING, Any

import click

from ..client.workloads import WORKLOADS, Workload
from ._remote import connected, escape_controls, server_options

if TYPE_CHECKING:
    from ..client.benchmark import WorkloadResult

CUSTOM = Workload("custom", clients=1, requests=2, own_tokens=(128, 128), new_tokens=(128, 128))
MAX_TOKENS = 10_000_000
MAX_REASONS = 5
SPARE_FILES = 64


def _lengths(_context: click.Context, _parameter: click.Parameter, text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    match = re.fullmatch(r"(\d{1,9})(?:-(\d{1,9}))?", text)
    if not match or not 1 <= int(match[1]) <= int(match[2] or match[1]) <= MAX_TOKENS:
        raise click.BadParameter(f"{text!r} is not a number or a range, such as 128 or 32-160, from 1 to {MAX_TOKENS}")
    return int(match[1]), int(match[2] or match[1])


@click.command()
@click.argument("url")
@server_options
@click.option("-w", "--workload", "names", multiple=True, type=click.Choice(list(WORKLOADS)), help="May be repeated.")
@click.option("-c", "--clients", type=click.IntRange(1), help="Requests at a time.")
@click.option("-n", "--requests", type=click.IntRange(1), help="In all. Default: two for each client.")
@click.option("--prompt-tokens", "own_tokens", callback=_lengths, metavar="N[-M]", help="After the shared ones.")
@click.option("--new-tokens", callback=_lengths, metavar="N[-M]", help="In each answer.")
@click.option("--shared-tokens", type=click.IntRange(0, MAX_TOKENS), help="A beginning that all prompts share.")
@click.option("--chat", is_flag=True, help="Use /v1/chat/completions, not /v1/completions.")
@click.option(
    "--timeout", type=click.FloatRange(0, min_open=True), default=600, help="Seconds a request. Default: 600."
)
@click.option("--seed", type=int, help="Picks the prompts. Default: new ones, which no cache holds.")
@click.option("--json", "as_json", is_flag=True, help="Print the results as JSON.")
def bench(
    url: str,
    model: str | None,
    api_key: str | None,
    insecure: bool,
    names: tuple[str, ...],
    chat: bool,
    timeout: float,
    seed: int | None,
    as_json: bool,
    **shape: Any,
) -> int:
    """Load an OpenAI-compatible server, and print its throughput and latency.

    Runs all the named workloads by default. The options for clients, requests and lengths alter the chosen workloads,
    or without -w make one of their own. Exits with 1 if any request fails.
    """
    from ..client.benchmark import negotiate, run_workload
    from ..client.load_generator import BenchTarget

    workloads = _choose(names, {name: value for name, value in shape.items() if value is not None})
    _raise_open_file_limit(max(workload.clients for workload in workloads))
    seed = random.randrange(1 << 32) if seed is None else seed
    with connected(url, model, api_key, insecure) as (endpoint, model):
        target, refused = negotiate(BenchTarget(endpoint, model, chat=chat, timeout=timeout))
        click.echo(escape_controls(f"{model} at {endpoint.url}{target.path}"), err=as_json)
        for name in refused:
            click.echo(f"The server refuses `{name}`, so it is left out.", err=as_json)
        results = []
        for workload in workloads:
            click.echo(f"\n{_title(workload)}", err=as_json)
            results.append(run_workload(target, workload, seed))
            if not as_json:
                click.echo(escape_controls("\n".join(_lines(results[-1]))))
    if as_json:
        setting = {"url": endpoint.url + target.path, "model": model, "seed": seed, "refused_fields": refused}
        click.echo(json.dumps({**setting, "results": list(map(asdict, results))}, indent=2))
    return int(any(one.failures for one in results))


def _choose(names: tuple[str, ...], shape: dict[str, Any]) -> list[Workload]:
    bases = [WORKLOADS[name] for name in dict.fromkeys(names)] or ([CUSTOM] if shape else list(WORKLOADS.values()))
    if "clients" in shape:
        shape.setdefault("requests", 2 * shape["clients"])
    altered = (replace(base, **shape) for base in bases)
    return [replace(workload, clients=min(workload.clients, workload.requests)) for workload in altered]


def _raise_open_file_limit(count: int) -> None:
    """Otherwise this process's own limit on open files would be counted against the server."""
    needed, (soft, hard) = count + SPARE_FILES, resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY or needed <= soft:
        return
    with contextlib.suppress(ValueError, OSError, OverflowError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (needed, hard))
        return
    raise click.ClickException(f"{count} clients need {needed} open files, which is more than `ulimit -Hn` allows")


def _title(workload: Workload) -> str:
    def span(bounds: tuple[int, int]) -> str:
        return "-".join(map(str, dict.fromkeys(bounds)))

    shared = f"{workload.shared_tokens} shared + " if workload.shared_tokens else ""
    return (
        f"{workload.name}: {workload.requests} requests, {workload.clients} at a time; "
        f"{shared}{span(workload.own_tokens)} prompt and {span(workload.new_tokens)} new tokens"
    )


def _lines(result: "WorkloadResult") -> list[str]:
    speed, unit = result.speed, "tokens" if result.counted_from == "usage" else "chunks"
    prompts = "" if result.prompt_tokens is None else f"{result.prompt_tokens} prompt and "
    lines = [
        f"{speed.tokens_per_second:.1f} output {unit}/s, {result.answered / speed.seconds:.2f} requests/s",
        f"{result.answered} answered and {sum(result.failures.values())} failed in {speed.seconds:.1f} s; "
        f"{prompts}{result.output_tokens} output {unit}",
    ]
    spreads = {
        "First token": speed.first_token,
        "Each later token": speed.per_token if unit == "tokens" else None,
        "Gap between chunks": speed.gap,
        "Whole request": speed.request,
    }
    if result.answered:
        lines.append(f"{'ms':20}" + "".join(f"{name:>10}" for name in ("p50", "p90", "p99", "max")))
    for name, spread in spreads.items():
        if spread:
            lines.append(f"{name:20}" + "".join(f"{seconds * 1000:10.1f}" for seconds in astuple(spread)))
    reasons = list(result.failures.items())
    lines += [f"{count} failed: {reason}" for reason, count in reasons[:MAX_REASONS]]
    if others := reasons[MAX_REASONS:]:
        lines.append(f"{sum(count for _, count in others)} failed for other reasons, which --json lists")
    return [f"  {line}" for line in (*lines, *result.notes)]
