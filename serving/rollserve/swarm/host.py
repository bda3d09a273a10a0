"""Starts a swarm, or servers that join one, and asks a swarm what it holds."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from rollserve_engine.metadata import petals
from rollserve_engine.metadata.architectures import Config
from rollserve_engine.metadata.machine import usable_cores
from rollserve_engine.metadata.swarm import ServerInfo, format_spans
from rollserve_engine.protocol.control import LoadProgress
from rollserve_engine.storage.cache import Report

from ..artifacts.environments.interpreter import find_interpreter
from ..artifacts.fetch import Files
from ..artifacts.locations import Source
from ..config.model import load_model_config
from ..config.properties import Entry
from ..config.server import examine_server_config
from ..errors import LoadFailed
from ..planning.petals import fetch_blocks, prefix_of
from ..planning.preparation import fetch_directory
from ..urls import hide_credentials
from .addresses import Host, identity_file, is_loopback
from .nodes import SwarmNode, SwarmNodes

MIN_CACHE_TOKENS = 16384
# So that the settings need not name peers yet.
NO_CLIENT = (Entry("engine", "Python", "rollserve swarm"), Entry("option.rolling_batch", "auto", "rollserve swarm"))

Choose = Callable[[str, int], Sequence[range]]  # given the prefix and the number of blocks: each server's blocks


class ModelServers(NamedTuple):
    blocks: int
    servers: list[ServerInfo]


@dataclass(frozen=True)
class LocalBlocks:
    """The part of a model that this machine is to serve."""

    files: Files
    prefix: str
    spans: Sequence[range]


class SwarmHost:
    def __init__(self, source: Source | None, report: Report, wrote: Callable[[str], object]) -> None:
        """Raises ConfigError. The model's own settings count, as they do for a client."""
        source = source or Source("", "", None)
        server = examine_server_config(None, [], os.environ)
        self.directory = fetch_directory(source, server, report)
        settings = load_model_config(self.directory, (*source.overrides, *NO_CLIENT), os.environ).settings
        self.settings = replace(settings, engine="Petals")
        self._report, self._wrote = report, wrote

    def fetch(self, choose: Choose) -> LocalBlocks:
        def check(config: Config) -> None:
            if reason := petals.petals_unsupported_reason(config):
                raise LoadFailed(reason)

        if reason := petals.invalid_prefix_reason(self.settings.dht_prefix):
            raise LoadFailed(f"the prefix {reason}")
        files = fetch_blocks(self.settings, self.directory, self._report, check, range(0))
        prefix = prefix_of(self.settings, self.directory, files.config)
        spans = choose(prefix, petals.block_count(files.config))
        if any(files.path.glob("*.index.json")):  # Only now do we know which shards.
            blocks = range(spans[0].start, spans[-1].stop)
            files = fetch_blocks(self.settings, self.directory, self._report, check, blocks)
        return LocalBlocks(files, prefix, spans)

    def model_id(self, local: LocalBlocks) -> str:
        """As a client in another folder must give it."""
        given = self.settings.model_id
        is_local = not given or ((self.directory or Path()) / given).exists()
        return str(local.files.path.absolute()) if is_local else hide_credentials(given or "")

    def nodes(self) -> SwarmNodes:
        interpreter = find_interpreter(self.settings, self.directory, self._report)
        return SwarmNodes(interpreter, self.settings.model_loading_timeout, self._wrote)

    def list_servers(self, peers: Sequence[str]) -> dict[str, ModelServers]:
        """By prefix."""
        with self.nodes() as nodes:
            self._report(LoadProgress("asking the swarm"))
            nodes.start("list_models", "the listing").configure(peers=peers, timeout=self.settings.connect_timeout)
            models = nodes.next_progress()[1]["models"]
        return {
            prefix: ModelServers(model["blocks"], [ServerInfo(**server) for server in model["servers"]])
            for prefix, model in sorted(models.items())
        }

    def start_servers(self, nodes: SwarmNodes, local: LocalBlocks) -> list[SwarmNode]:
        self._report(LoadProgress("importing Petals"))
        return [nodes.start("server", f"the server of blocks {format_spans([span])}") for span in local.spans]

    def bootstrap(self, nodes: SwarmNodes, host: Host, listen: str) -> list[str]:
        """Its addresses, as other machines reach it if they can."""
        nodes.start("bootstrap", "the bootstrap peer").configure(listen=listen, identity=str(identity_file(host)))
        addresses: list[str] = nodes.next_progress()[1]["addresses"]
        return [address for address in addresses if not is_loopback(address)] or addresses

    def serve(
        self,
        nodes: SwarmNodes,
        servers: Sequence[SwarmNode],
        local: LocalBlocks,
        peers: Sequence[str],
        listens: Sequence[str],
        device: str | None,
        cache_tokens: int | None,
    ) -> dict[SwarmNode, ServerInfo]:
        """Returns when all of them serve."""
        for index, (server, span) in enumerate(zip(servers, local.spans, strict=True)):
            server.configure(
                path=str(local.files.path.absolute()),
                prefix=local.prefix,
                peers=peers,
                listen=listens[index],
                blocks=[span.start, span.stop],
                index=index,
                device=device,
                dtype=self.settings.dtype,
                threads=self.settings.threads or max(1, usable_cores() // len(servers)),
                cache_tokens=cache_tokens or max(MIN_CACHE_TOKENS, petals.context_length(local.files.config)),
            )
        spans, loaded, serving = dict(zip(servers, local.spans, strict=True)), 0, dict[SwarmNode, ServerInfo]()
        while len(serving) < len(servers):
            node, report = nodes.next_progress()
            if "peer" in report:
                serving[node] = ServerInfo(report["peer"], spans[node].start, spans[node].stop)
            else:
                self._report(LoadProgress("loading the blocks", loaded, sum(map(len, local.spans)), "blocks"))
                loaded += 1
        return {server: serving[server] for server in servers}
