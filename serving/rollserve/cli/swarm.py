"""`rollserve swarm`."""

import contextlib
import json
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from rollserve_engine.metadata.petals import invalid_peers_reason
from rollserve_engine.metadata.swarm import ServerInfo, divide, format_spans, gaps, weakest

from ..config.properties import ConfigError
from ..config.settings import value_types
from ..errors import LoadFailed
from ..swarm.addresses import LOOPBACK_PEER, PORT, Host, is_loopback, listen_address, parse_host
from ._terminal import ProgressPrinter, show_warnings

if TYPE_CHECKING:
    from ..swarm.host import SwarmHost
    from ..swarm.nodes import SwarmNode, SwarmNodes

PORTS = click.IntRange(0, 65535)

peers_option = click.option(
    "--peers", metavar="ADDRESS,...", help="Peers of the swarm. Default: that of a plain `rollserve swarm up`."
)


def server_options(command: Callable[..., None]) -> Callable[..., None]:
    options = [
        click.argument("model"),
        click.option("--host", type=parse_host, default="127.0.0.1", metavar="IP", help="Default: 127.0.0.1."),
        click.option("--dht-prefix", help="The model's name in the swarm. Default: as Petals names it."),
        click.option("--device", help="Such as cpu or cuda:0. Default: the GPUs in turn, or else the CPU."),
        click.option("--cache-tokens", type=click.IntRange(1), help="Each server's cache. Default: at least 16384."),
        click.option("--quantize", type=click.Choice(["int8", "int4"]), help="Round the blocks' weights, on a CPU."),
        click.option(
            "--stock", is_flag=True, help="Run Petals' own blocks, which are slower and can be trained through."
        ),
        click.option("-v", "--verbose", is_flag=True, help="Show Petals' own log."),
    ]
    for option in reversed(options):
        command = option(command)
    return command


@contextlib.contextmanager
def _swarm_host(model: str | None, verbose: bool = False, **settings: Any) -> Iterator["SwarmHost"]:
    from ..models.store import locate
    from ..swarm.host import SwarmHost

    show_warnings()
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: sys.exit(0))
    try:
        source = locate(model, Path.cwd()) if model else None
        swarm_host = SwarmHost(
            source, ProgressPrinter("swarm"), lambda line: click.echo(line, err=True) if verbose else None
        )
        swarm_host.settings = replace(swarm_host.settings, **{name: value for name, value in settings.items() if value})
        yield swarm_host
    except (ConfigError, LoadFailed, OSError) as error:
        raise click.ClickException(str(error)) from error


def _peers(given: str | None, swarm_host: "SwarmHost") -> tuple[str, ...]:
    peers = (value_types.WORDS.parse(given) if given else swarm_host.settings.initial_peers) or (LOOPBACK_PEER,)
    if reason := invalid_peers_reason(peers):
        raise click.ClickException(f"--peers: {reason}")
    return peers


def _parse_blocks(text: str, total: int) -> range:
    start, _, end = text.partition(":")
    if not (start.isdecimal() and end.isdecimal() and int(start) < int(end) <= total):
        raise LoadFailed(f"--blocks must be START:END within 0:{total}, not {text!r}")
    return range(int(start), int(end))


def _escape(value: str) -> str:
    return value.replace("\\", "\\\\").replace("\n", "\\n")


def _wait_until_stopped(
    nodes: "SwarmNodes", servers: dict["SwarmNode", ServerInfo], settings: Sequence[str] = ()
) -> None:
    """One server's end leaves the others running, since clients may have a spare for it."""
    for node, info in servers.items():
        click.echo(f"Server {info} is ready, pid {node.pid}", err=True)
    if settings:
        click.echo("The swarm is up. For serving.properties:\n", err=True)
        click.echo("\n".join(settings))
    click.echo("\nCtrl-C stops it.", err=True)
    with contextlib.suppress(KeyboardInterrupt):
        while servers:
            node, report = nodes.next_report()
            if "error" in report or "ended" in report:
                click.echo(f"Warning: {node.name} {report.get('ended') or 'failed: ' + report['error']}", err=True)
            if "ended" in report:
                servers.pop(node, None)
        raise click.ClickException("no server is left")


@click.group()
def swarm() -> None:
    """Run a private Petals swarm."""


@swarm.command()
@server_options
@click.option("--servers", "count", type=click.IntRange(1), default=2, help="How many share the blocks. Default: 2.")
@click.option("--blocks", metavar="START:END", help="Those of this machine, if others will join. Default: all.")
@click.option("--port", type=PORTS, default=PORT, help=f"Default: {PORT}; the servers take the next ones. 0 picks any.")
def up(
    model: str,
    host: Host,
    dht_prefix: str | None,
    quantize: str | None,
    stock: bool,
    verbose: bool,
    count: int,
    blocks: str | None,
    port: int,
    **server: Any,
) -> None:
    """Start a bootstrap peer, and servers that share MODEL's blocks.

    MODEL is a hub id or a directory. Prints the lines for serving.properties.
    """

    def choose(prefix: str, total: int) -> list[range]:
        own = _parse_blocks(blocks, total) if blocks else range(total)
        if count > len(own):
            raise LoadFailed(
                f"--servers is {count}, but {'--blocks' if blocks else 'the model'} has only {len(own)} blocks"
            )
        return [own[span.start : span.stop] for span in divide(len(own), count)]

    with _swarm_host(model, verbose, dht_prefix=dht_prefix, quantize=quantize) as swarm_host:
        first, *others = [listen_address(host, port and port + index) for index in range(count + 1)]
        local = swarm_host.fetch(choose, stock)
        with swarm_host.nodes() as nodes:
            servers = swarm_host.start_servers(nodes, local)
            peers = swarm_host.bootstrap(nodes, host, first)
            serving = swarm_host.serve(nodes, servers, local, peers, others, **server)
            settings = {
                "engine": "Petals",
                "option.model_id": swarm_host.model_id(local),
                "option.revision": swarm_host.settings.revision,
                "option.initial_peers": ",".join(peers),
                "option.dht_prefix": local.prefix,
            }
            _wait_until_stopped(nodes, serving, [f"{key}={_escape(value)}" for key, value in settings.items() if value])


@swarm.command()
@server_options
@peers_option
@click.option("--blocks", metavar="START:END", help="END is not included. Default: those with the fewest servers.")
@click.option("--port", type=PORTS, default=0, help="Default: any that is free.")
def join(
    model: str,
    host: Host,
    dht_prefix: str | None,
    quantize: str | None,
    stock: bool,
    verbose: bool,
    peers: str | None,
    blocks: str | None,
    port: int,
    **server: Any,
) -> None:
    """Add a server of MODEL's blocks to a swarm."""

    def choose(prefix: str, total: int) -> list[range]:
        if blocks is None:
            models = swarm_host.list_servers(addresses)
            if models and prefix not in models:
                raise LoadFailed(f"the swarm has {', '.join(models)}, not {prefix}; give --dht-prefix, or --blocks")
            present = [one for one in models[prefix].servers if one.state != "unreachable"] if models else []
            return [weakest(present, total)]
        return [_parse_blocks(blocks, total)]

    with _swarm_host(model, verbose, dht_prefix=dht_prefix, quantize=quantize) as swarm_host:
        addresses = _peers(peers, swarm_host)
        if addresses == ("public",):
            raise LoadFailed("only a private swarm can be joined as a server")
        if host.is_loopback and not any(map(is_loopback, addresses)):
            raise LoadFailed("the swarm is on other machines; give --host, an address of this one that they can reach")
        listen = listen_address(host, port)
        local = swarm_host.fetch(choose, stock)
        with swarm_host.nodes() as nodes:
            servers = swarm_host.start_servers(nodes, local)
            _wait_until_stopped(nodes, swarm_host.serve(nodes, servers, local, addresses, [listen], **server))


@swarm.command()
@peers_option
@click.option("--json", "as_json", is_flag=True, help="Print it as JSON.")
def status(peers: str | None, as_json: bool) -> int:
    """Show which peers hold which blocks, and the gaps. Exits with 1 if no model can be served, or one has a gap."""
    with _swarm_host(None) as swarm_host:
        models = swarm_host.list_servers(_peers(peers, swarm_host))
    document = {}
    for prefix, (blocks, servers) in models.items():
        servers.sort(key=lambda server: (server.start, server.end))
        missing = gaps([server for server in servers if server.state == "online"], blocks)
        spans = [[gap.start, gap.stop] for gap in missing]
        document[prefix] = {"blocks": blocks, "servers": list(map(asdict, servers)), "gaps": spans}
        if not as_json:
            _show(prefix, blocks, servers, missing)
    if as_json or not models:
        click.echo(json.dumps(document, indent=2) if as_json else "The swarm has no servers.")
    return int(not models or any(model["gaps"] for model in document.values()))


def _show(prefix: str, blocks: int, servers: list[ServerInfo], missing: list[range]) -> None:
    name = prefix if str(prefix).isprintable() else ascii(prefix)  # Any peer may have made it up.
    click.echo(f"{name}: {blocks} blocks, " + (f"no server holds {format_spans(missing)}" if missing else "no gaps"))
    click.echo(f"  {'Blocks':8}{'State':13}{'Ping':9}{'Free cache':15}{'Weights':10}{'Rewinds':9}Peer")
    for server in servers:
        ping = "" if server.round_trip is None else f"{server.round_trip * 1000:.0f} ms"
        cache = "" if server.free_tokens is None else f"{server.free_tokens} tokens"
        about = f"{server.state:13}{ping:9}{cache:15}{server.weights:10}{'yes' if server.rewinds else 'no':9}"
        click.echo(f"  {f'{server.start}:{server.end}':8}{about}{server.peer}")
