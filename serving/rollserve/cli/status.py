"""`rollserve status`."""

import json
import os
from pathlib import Path
from typing import Any
from urllib.parse import quote

import click

from ..config.properties import ConfigError
from ..config.server import load_server_config
from ..config.settings import value_types
from ._remote import CLIENT_KEY_VARIABLE

COLUMNS = ("Model", "Status", "Queue", "Device", "Worker", "PID", "State", "Jobs", "Cache")


class Client:
    """Reads a rollserve's JSON routes, at an address as its settings give it."""

    def __init__(self, address: value_types.Address, key: str | None, insecure: bool) -> None:
        from ..client.http import HttpClient

        self._address = address
        if address.scheme == "unix":
            self._http = HttpClient("http://localhost", key, socket=address.host)
        else:
            host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(address.host, address.host)
            self._http = HttpClient(str(address._replace(host=host)), key, insecure=insecure)

    def get(self, path: str) -> Any:
        from ..client.http import ClientError

        try:
            with self._http.open(path) as reply:
                status, document = reply.status_code, json.loads(reply.read())
        except (ClientError, ValueError) as error:
            cause = self._http.reason(error.__cause__ or error)
            raise click.ClickException(f"no rollserve answers at {self._address}: {cause}") from error
        if status != 200:
            raise click.ClickException(f"{self._address} answered {status}: {document.get('message', document)}")
        return document

    def describe_all(self) -> list[Any]:
        names: dict[str, None] = {}
        page: Any = {"nextPageToken": "0"}
        while "nextPageToken" in page:
            page = self.get(f"/models?next_page_token={page['nextPageToken']}")
            names |= dict.fromkeys(entry["modelName"] for entry in page["models"])
        return [version for name in names for version in self.get(f"/models/{quote(name, safe='')}?details=true")]


def _address(text: str) -> value_types.Address:
    """As `chat` takes it too: the scheme may be missing, and `/v1` may follow."""
    if not text.startswith("unix:"):
        text = (text if "://" in text else f"http://{text}").rstrip("/").removesuffix("/v1")
    address: value_types.Address = value_types.ADDRESS.parse(text)
    return address


def _rows(version: Any) -> list[list[str]]:
    model = version["models"][0]
    title = ":".join(filter(None, [model["modelName"], version.get("version")]))
    lead = [title, model["status"], str(model["requestInQueue"])]
    rows = []
    for group in model["workerGroups"]:
        kind, index = group["device"]["deviceType"], group["device"]["deviceId"]
        device = f"{kind}{index if index >= 0 else ''} ({group['minWorkers']}-{group['maxWorkers']})"
        for worker in group["workers"]:
            state = worker["loading"]["phase"] if "loading" in worker else worker["status"]
            cache = f"{worker['cacheTokensUsed']}/{worker['cacheTokens']}" if "cacheTokens" in worker else ""
            rows.append(
                [*lead, device, str(worker["id"]), str(worker.get("pid", "")), state, str(worker["jobs"]), cache]
            )
        if not group["workers"]:
            rows.append([*lead, device, "", "", model["loading"]["phase"] if "loading" in model else "no workers"])
    return rows


@click.command()
@click.argument("address", required=False)
@click.option("-f", "--config-file", type=Path, metavar="FILE", help="The server's settings, for its address and key.")
@click.option("--api-key", metavar="KEY", help="Default: the settings' key, such as $SERVING_API_KEY.")
@click.option("-k", "--insecure", is_flag=True, help="Accept a self-signed certificate.")
@click.option("--json", "as_json", is_flag=True, help="Print the management API's descriptions.")
def status(address: str | None, config_file: Path | None, api_key: str | None, insecure: bool, as_json: bool) -> None:
    """Show a running server's models and workers.

    ADDRESS is a URL, host:port or unix:/path. By default it comes from the server's settings.
    """
    from rich.console import Console
    from rich.table import Table

    try:
        settings = load_server_config(config_file, [], os.environ).settings
        place = _address(address) if address else settings.management_address or settings.inference_address
    except ConfigError as error:
        raise click.ClickException(str(error)) from error
    except ValueError:
        raise click.ClickException(f"the address must be {value_types.ADDRESS.expected}, not {address!r}") from None
    key = api_key or settings.management_api_key or settings.api_key or os.environ.get(CLIENT_KEY_VARIABLE)
    versions = Client(place, key, insecure).describe_all()
    if as_json:
        click.echo(json.dumps(versions, indent=2))
        return
    table = Table(*COLUMNS, box=None, pad_edge=False)
    for row in (row for version in versions for row in _rows(version)):
        table.add_row(*row)
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 1000  # A pipe has no width to fold to.
    console.print(table if versions else "No models are loaded.")
    for model in (version["models"][0] for version in versions):
        if "error" in model:
            console.print(f"{model['modelName']}: {model['error']}")
