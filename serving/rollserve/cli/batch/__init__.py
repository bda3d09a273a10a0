"""`rollserve batch`."""

import logging
import os
from pathlib import Path

import click

from ...config.properties import ConfigError, Entry
from ...config.server import load_server_config
from .._terminal import start_logging


@click.command()
@click.argument("requests", metavar="IN.jsonl", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("-o", "--output", required=True, type=Path, metavar="OUT.jsonl", help="Gets a line for each request.")
@click.option("-m", "--model", metavar="URL", help="A path, a hub id, or a name in the store. Default: its only one.")
@click.option("-s", "--model-store", type=Path, metavar="DIR", help="As for `serve`.")
@click.option("-f", "--config-file", type=Path, metavar="FILE", help="As for `serve`.")
@click.option("--overwrite", is_flag=True, help="Start again, whatever the output holds.")
def batch(
    requests: Path, output: Path, model: str | None, model_store: Path | None, config_file: Path | None, overwrite: bool
) -> None:
    """Run a file of requests through a model, resuming an unfinished run.

    Exits with 3 if some requests failed; their lines hold the errors.
    """
    import uvloop

    from .requests import RequestsFile
    from .results import ResultsFile
    from .run import choose_source, run_batch

    if not requests.is_file():
        raise click.ClickException(f"{requests} must be a regular file, since it is read again to resume")
    flags = [Entry("model_store", str(model_store.absolute()), "--model-store")] if model_store else []
    try:
        config = load_server_config(config_file, flags, os.environ)
        start_logging(config)
        source = choose_source(config, model)
        file = RequestsFile(requests)
        results = ResultsFile(output, file, source.url, overwrite)
        exit_status = uvloop.new_event_loop().run_until_complete(run_batch(config, source, file, results))
    except (ConfigError, OSError) as error:
        raise click.ClickException(str(error)) from error
    logging.shutdown()
    os._exit(exit_status)  # Python would wait for the threads of an unfinished download.
