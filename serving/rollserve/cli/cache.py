"""`rollserve cache`."""

import os
from datetime import datetime
from pathlib import Path

import click

from rollserve_engine.storage import packed

from ..config.properties import ConfigError
from ..config.settings.value_types import MB


def _describe(entry: packed.PackedEntry) -> str:
    used = "in use" if packed.is_in_use(entry) else f"{datetime.fromtimestamp(entry.last_used):%Y-%m-%d %H:%M}"
    source = "".join(character if character.isprintable() else "?" for character in entry.source)
    return f"{entry.size / MB:8.0f} MB  {used:16}  {source} ({entry.contents})"


@click.command()
@click.argument("action", type=click.Choice(["list", "clear"]), default="list")
@click.argument("text", default="")
@click.option("-f", "--config-file", type=Path, metavar="FILE", help="The server's settings: packed_cache_dir.")
def cache(action: str, text: str, config_file: Path | None) -> None:
    """List or clear the cache of packed weights and compiled kernels.

    With TEXT, only the models whose path holds it. What a running worker uses is kept.
    """
    from ..config.server import load_server_config
    from ..planning.caches import packed_cache_root

    try:
        server = load_server_config(config_file, [], os.environ)
        root = packed_cache_root(server)
        entries = [entry for entry in reversed(packed.entries_in(root)) if text in entry.source]
        for entry in entries:
            line = _describe(entry)
            click.echo(line if action == "list" else f"{'removed' if packed.remove(entry) else 'kept   '} {line}")
    except (ConfigError, OSError) as error:
        raise click.ClickException(str(error)) from error
    size, limit = sum(entry.size for entry in packed.entries_in(root)), server.settings.packed_cache_size_mb
    click.echo(f"{root} holds {size / MB:.0f} of {limit} MB (packed_cache_size_mb)")
