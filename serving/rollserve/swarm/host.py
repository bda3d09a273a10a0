"""Starts a swarm, or servers that join one, and asks a swarm what it holds."""

import logging
import os
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from rollserve_engine.metadata import petals
from rollserve_engine.metadata.architectures import Config
from rollserve_engine.metadata.machine import usable_cores
from rollserve_engine.metadata.quantization.config import find_quantization
from rollserve_engine.metadata.swarm import ServerInfo, format_spans
from rollserve_engine.protocol.control import LoadProgress
from rollserve_engine.storage.cache import Report

from ..artifacts.environments.interpreter import find_interpreter
from ..artifacts.environments.python import Interpreter
from ..artifacts.fetch import Files
from ..artifacts.locations import Source
from ..config.model import load_model_config
from ..config.properties import Entry
from ..config.server import load_server_config
from ..errors import LoadFailed
from ..planning import secure_mode
from ..planning.caches import packed_cache
from ..planning.petals import fetch_blocks, prefix_of
from ..planning.preparation import fetch_directory
from ..urls import hide_credentials
from .addresses import Host, identity_file, is_loopback
from .nodes import SwarmNode, SwarmNodes

log = logging.getLogger("rollserve.load")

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
    stock: bool  # It is to run on Petals' own blocks, even if we have ours.

    @property
    def blocks(self) -> range:
        return range(self.spans[0].start, self.spans[-1].stop)


class SwarmHost:
    def __init__(self, source: Source | None, report: Report, wrote: Callable[[str], object]) -> None:
        """Raises ConfigError. The model's own settings count, as they do for a client."""
        source = source or Source("", "", None)
        server = load_server_config(None, [], os.environ)
        self.directory = fetch_directory(source, server, report)
        config = load_model_config(self.directory, (*source.overrides, *NO_CLIENT), os.environ)
        self.settings = replace(config.settings, engine="Petals")
        self._secure_mode, self._kernel_cache = server.secure_mode, packed_cache(server)
        if mode := server.secure_mode:
            unpacked = secure_mode.scan(mode.controls, self.directory) if self.directory and source.packed else ()
            findings = *secure_mode.check_settings(mode, config), *secure_mode.check_code(mode, self.directory)
            secure_mode.enforce([*findings, *secure_mode.check_channels(mode), *unpacked])
        self._report, self._wrote = report, wrote

    def fetch(self, choose: Choose, stock: bool = False) -> LocalBlocks:
        def check(config: Config) -> None:
            why_not = petals.petals_unsupported_reason(config, self.settings.trust_remote_code)
            if reason := why_not or (stock and petals.stock_unsupported_reason(config)):
                raise LoadFailed(reason)

        if reason := petals.invalid_prefix_reason(self.settings.dht_prefix):
            raise LoadFailed(f"the prefix {reason}")
        files = fetch_blocks(self.settings, self.directory, self._report, check, range(0))
        prefix = prefix_of(self.settings, self.directory, files.config)
        if stock and (files.gguf or find_quantization(files.config, files.path)):
            raise LoadFailed("Petals' own blocks cannot run a quantized checkpoint or a GGUF file", "remove --stock")
        local = LocalBlocks(files, prefix, choose(prefix, petals.block_count(files.config)), stock)
        if not files.gguf and any(files.path.glob("*.index.json")):  # Only now do we know which shards.
            local = replace(local, files=fetch_blocks(self.settings, self.directory, self._report, check, local.blocks))
        if self._secure_mode:
            secure_mode.enforce(secure_mode.check_checkpoint(self._secure_mode, local.files.path))
        return local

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
        settings, threads = self.settings, self.settings.threads or max(1, usable_cores() // len(servers))
        common = {"path": str(local.files.path.absolute()), "device": device, "dtype": settings.dtype}
        with tempfile.TemporaryDirectory(prefix="rollserve-swarm-") as folder:
            rounds = not local.stock and self._record_reference(nodes, local, folder, common)
            if settings.rounds_to and not rounds:
                log.warning(
                    "%s rounds nothing here: it is for unquantized weights in our own blocks, on a CPU",
                    settings.quantize,
                )
            for index, (server, span) in enumerate(zip(servers, local.spans, strict=True)):
                server.configure(
                    **common,
                    prefix=local.prefix,
                    peers=peers,
                    listen=listens[index],
                    start=span.start,
                    end=span.stop,
                    index=index,
                    int8=rounds and settings.rounds_to == "int8",
                    threads=threads,
                    cache_tokens=cache_tokens,
                    reference=folder,
                    first_block=local.blocks.start,
                    kernel_cache=self._kernel_cache and asdict(self._kernel_cache),
                )
            return self._wait_for(nodes, dict(zip(servers, local.spans, strict=True)))

    def _record_reference(self, nodes: SwarmNodes, local: LocalBlocks, folder: str, common: dict[str, Any]) -> bool:
        """With our own transformers, which is today's. Returns whether the blocks can follow `option.quantize`."""
        if local.files.config.get("model_type") in petals.STOCK_ONLY_TYPES:
            return False
        node, blocks = nodes.start("reference", "transformers' forward", Interpreter()), local.blocks
        int4 = self.settings.rounds_to == "int4"
        node.configure(**common, blocks=[blocks.start, blocks.stop], folder=folder, int4=int4, threads=usable_cores())
        while "block" in (report := nodes.next_progress()[1]):
            done = report["block"] - blocks.start
            self._report(LoadProgress("running transformers' forward", done, len(blocks), "blocks"))
        node.is_done = True
        return bool(report["rounds"])

    def _wait_for(self, nodes: SwarmNodes, spans: dict[SwarmNode, range]) -> dict[SwarmNode, ServerInfo]:
        loaded, serving = set[int](), dict[SwarmNode, ServerInfo]()
        while len(serving) < len(spans):
            node, report = nodes.next_progress()
            if "peer" in report:
                serving[node] = ServerInfo(report["peer"], spans[node].start, spans[node].stop)
            else:
                self._report(LoadProgress("loading the blocks", len(loaded), sum(map(len, spans.values())), "blocks"))
                loaded.add(report["loading"])
        return {server: serving[server] for server in spans}
