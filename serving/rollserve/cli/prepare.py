"""`rollserve prepare`."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

import click

from ..config.properties import ConfigError
from ..errors import LoadFailed
from ._terminal import ProgressPrinter, show_warnings

if TYPE_CHECKING:
    from ..planning.spec import ModelSpec


def _pack(spec: "ModelSpec") -> None:
    """A failure is only a warning, since the machine that serves it may have what this one lacks."""
    import asyncio

    from ..planning.placement import find_gpus
    from ..replicas.packing import can_be_packed, pack

    if not can_be_packed(spec) or (spec.settings.load_on_devices == "*" and find_gpus()):
        return
    click.echo("  loading it once, to pack its weights", err=True)
    try:
        ready = asyncio.run(pack(spec))
    except (LoadFailed, OSError) as error:
        click.echo(f"Warning: {spec.name} is not packed: {error}", err=True)
    else:
        click.echo(f"  packed: {ready.mapped_from or f'nothing but kernels ({ready.description})'}")


@click.command()
@click.argument("models", nargs=-1, required=True, metavar="DIR...")
@click.option(
    "-f", "--config-file", type=Path, metavar="FILE", help="The server's settings: download_dir, and defaults."
)
@click.option("--no-pack", is_flag=True, help="Do not pack the weights for this machine's CPU.")
def prepare(models: tuple[str, ...], config_file: Path | None, no_pack: bool) -> None:
    """Download weights, build environments and pack weights ahead of time.

    Each DIR is a model's directory, a store of them, or a hub id, an archive, a GGUF file or a URL.
    """
    from ..config.server import load_server_config
    from ..models.store import locate, scan_store
    from ..planning.placement import Machine
    from ..planning.planner import Planner
    from ..planning.preparation import fetch_directory

    show_warnings()
    sources = []
    try:
        server = load_server_config(config_file, [], os.environ)
        for model in models:
            found, warnings = (
                scan_store(Path(model).resolve()) if os.path.isdir(model) else ([locate(model, Path())], [])
            )
            for warning in warnings:
                click.echo(f"Warning: {warning}", err=True)
            if not found:
                raise ConfigError(f"{model} holds no model")
            sources += found
    except ConfigError as error:
        raise click.ClickException(str(error)) from error

    failed = []
    for source in sources:
        try:
            report = ProgressPrinter(source.name)
            # The files are the same for any machine, and an image is often built on one without the GPUs.
            planner = Planner(source, fetch_directory(source, server, report), server, Machine(cores=1, gpus=0))
            spec = planner.prepare(report, ahead_of_time=True)
        except (ConfigError, LoadFailed, OSError) as error:
            click.echo(f"{source.name}: {error}", err=True)
            failed.append(source.name)
        else:
            for finding in planner.plan.findings:
                if finding.origin in map(planner.plan.config.origin, ("entry_point", "chat_template")):
                    click.echo(f"Warning: {finding}", err=True)
            click.echo(f"{source.name} is prepared")
            click.echo(f"  files:  {spec.path}\n  python: {spec.interpreter.executable}")
            if not no_pack:
                _pack(spec)
    if failed:
        raise click.ClickException(f"could not prepare {', '.join(failed)}")
