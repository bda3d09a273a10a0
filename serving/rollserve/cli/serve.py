"""`rollserve serve`."""

import logging
import os
from pathlib import Path

import click

from ..config.properties import ConfigError, Entry
from ..config.server import ServerConfig, load_server_config
from ._terminal import start_logging


@click.command()
@click.option(
    "-f", "--config-file", type=Path, metavar="FILE", help="Default: conf/config.properties, then config.properties."
)
@click.option(
    "-s", "--model-store", type=Path, metavar="DIR", help="A directory of model directories, or one model's own."
)
@click.option(
    "-m",
    "--models",
    multiple=True,
    metavar="URL...",
    help="Directories, archives, GGUF files, hub ids or URLs to serve in place of the store's.",
)
@click.option("--host", help="Default: 127.0.0.1.")
@click.option("--port", type=click.IntRange(0, 65535), help="Default: 8080. 0 picks a free one.")
@click.option("--watch", is_flag=True, help="Load, replace and unload models as the store changes.")
@click.argument("more_models", nargs=-1, metavar="")
def serve(
    config_file: Path | None,
    model_store: Path | None,
    models: tuple[str, ...],
    host: str | None,
    port: int | None,
    watch: bool,
    more_models: tuple[str, ...],
) -> None:
    """Serve the models of a store."""
    entries = (*models, *more_models)  # `-m a b` leaves b as an argument
    flags = [Entry("model_store", str(model_store.absolute()), "--model-store")] if model_store else []
    if entries:
        flags.append(Entry("load_models", ",".join(entries), "--models"))
    try:
        config = load_server_config(config_file, flags, os.environ, host, port)
        start_logging(config)
        # Passed apart from the setting, whose commas and spaces would cut a path in two.
        from_flag = entries and config.resolved.sources["load_models"] in flags
        exit_status = _run(config, entries if from_flag else (), watch)
    except ConfigError as error:
        raise click.ClickException(str(error)) from error
    logging.shutdown()
    os._exit(exit_status)  # Python would wait for the threads of an unfinished download.


def _run(config: ServerConfig, models: tuple[str, ...], watch: bool) -> int:
    import uvloop

    from ..server import Server

    async def run() -> int:
        return await Server(config, models, watch).run()

    return uvloop.new_event_loop().run_until_complete(run())
