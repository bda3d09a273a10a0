"""`rollserve check`."""

import json
import os
import sys
from pathlib import Path

import click

SERVER_FILE = "config.properties"


@click.command()
@click.argument("target", required=False, metavar="[PATH]")
@click.option(
    "-f", "--config-file", type=Path, metavar="FILE", help="Default: conf/config.properties, then config.properties."
)
@click.option("--gpus", type=click.IntRange(0, 1024), metavar="N", help="Plan for this many GPUs. Default: those here.")
@click.option("--all", "with_defaults", is_flag=True, help="List the settings that have their defaults too.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON document.")
def check(target: str | None, config_file: Path | None, gpus: int | None, with_defaults: bool, as_json: bool) -> int:
    """Show how models would be served, and what is wrong with their settings.

    PATH is a properties file, a model's directory, archive or GGUF file, a store, or a hub id. Without it, the models
    are those that `serve` would start with. Nothing is downloaded, loaded or run. The exit status is 1 if there is an
    error.
    """
    from rollserve_engine.metadata.machine import available_memory, usable_cores

    from ...config.server import examine_server_config
    from ...planning.placement import Machine, find_gpus
    from .discovery import check_path, is_remote
    from .report import as_document, as_text

    config_file = config_file and Path(os.path.abspath(config_file))
    path = target if target is None or is_remote(target) else Path(os.path.abspath(target))
    if isinstance(path, Path) and path.name.lower() == SERVER_FILE:
        path, config_file = None, path
    server = examine_server_config(config_file, [], os.environ)
    machine = Machine(usable_cores(), len(find_gpus()) if gpus is None else gpus, available_memory())
    result = check_path(path, server, machine)
    document = as_document(result, machine, with_defaults)
    if as_json:
        click.echo(json.dumps(document, indent=2))
    else:
        encoding = sys.stdout.encoding  # A name may hold what it does not.
        click.echo(as_text(document).encode(encoding, "backslashreplace").decode(encoding))
    return 0 if result.ok else 1
