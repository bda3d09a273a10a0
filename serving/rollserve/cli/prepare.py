"""`rollserve prepare`."""

import os
from pathlib import Path

import click

from ..config.properties import ConfigError
from ..errors import LoadFailed
from ._terminal import ProgressPrinter, show_warnings


@click.command()
@click.argument("models", nargs=-1, required=True, metavar="DIR...")
@click.option(
    "-f", "--config-file", type=Path, metavar="FILE", help="The server's settings: download_dir, and defaults."
)
def prepare(models: tuple[str, ...], config_file: Path | None) -> None:
    """Download weights and build environments ahead of time.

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
    if failed:
        raise click.ClickException(f"could not prepare {', '.join(failed)}")
