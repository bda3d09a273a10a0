"""What the commands that talk to an OpenAI-compatible server share."""

import io
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from ..client.endpoint import Endpoint

POLL_SECONDS = 0.2
CLIENT_KEY_VARIABLE = "ROLLSERVE_API_KEY"  # A server does not read it.
KEY_VARIABLES = [CLIENT_KEY_VARIABLE, "SERVING_API_KEY"]  # The first that is set counts.
_CONTROLS = {code: f"\\x{code:02x}" for code in (*range(0x20), *range(0x7F, 0xA0))}
_ESCAPES = _CONTROLS | {ord("\n"): "\n", ord("\t"): "\t", ord("\r"): ""}


def escape_controls(text: str) -> str:
    """Spells out control characters, so that what a server sends cannot drive the terminal."""
    return text.translate(_ESCAPES)


def server_options(command: Callable[..., Any]) -> Callable[..., Any]:
    options = [
        click.option("-m", "--model", metavar="NAME", help="Default: the server's only model."),
        click.option("--api-key", envvar=KEY_VARIABLES, metavar="KEY", help="Default: $SERVING_API_KEY."),
        click.option("-k", "--insecure", is_flag=True, help="Accept a self-signed certificate."),
    ]
    for option in reversed(options):
        command = option(command)
    return command


@contextmanager
def connected(url: str, model: str | None, key: str | None, insecure: bool) -> Iterator[tuple["Endpoint", str]]:
    """The server and the model's name, once that has loaded. A failure inside the block ends the command."""
    from ..client.endpoint import Endpoint
    from ..client.http import ClientError

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # A server may send what this terminal cannot encode.
    try:
        endpoint = Endpoint(url, key, insecure=insecure)
        model = model or endpoint.only_model()
        _wait_for_load(endpoint, model)
        yield endpoint, model
    except ClientError as error:
        raise click.ClickException(escape_controls(str(error))) from error


def _wait_for_load(endpoint: "Endpoint", model: str) -> None:
    from ._terminal import INTERVAL

    shown, shown_at = "", time.monotonic() - INTERVAL
    while phase := endpoint.loading_phase(model):
        if phase != shown and time.monotonic() - shown_at >= INTERVAL:
            shown, shown_at = phase, time.monotonic()
            click.echo(escape_controls(f"Waiting for {model} to load: {phase}"), err=True)
        time.sleep(POLL_SECONDS)
