"""The calls to hivemind and Petals: joining a swarm, finding its servers, and inference on one server.

Petals' own client is left out. Its failover does not work, it cannot be cancelled, and it can block for ever.
"""

import asyncio
import math
import re
import time
from collections.abc import Iterable
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import torch
from hivemind import P2P, MSGPackSerializer, PeerID, deserialize_torch_tensor, serialize_torch_tensor
from hivemind.dht import DHTNode
from hivemind.proto.runtime_pb2 import ExpertRequest, ExpertResponse
from petals.constants import PUBLIC_INITIAL_PEERS
from petals.data_structures import ServerState
from petals.utils.dht import _get_remote_module_infos, compute_spans
from petals.utils.ping import ping
from torch import Tensor

from ...metadata.petals import PUBLIC
from ...metadata.swarm import RemoteSpan, ServerInfo
from . import wire
from .shims import NO_NAT_OR_RELAY
from .swarm import CacheFull, ServerFailed, TooLong, Unreachable

STARTUP_TIMEOUT = 30
PING_INTERVAL, MAX_REFUSED_PINGS = 1.0, 2
LOOKUPS = SimpleNamespace(num_workers=32)  # stands in for the DHT process that Petals' lookup expects
NO_PROMPTS_OR_BEAMS = [serialize_torch_tensor(torch.empty(0, dtype=dtype)) for dtype in (torch.float32, torch.int64)]


class PetalsNetwork:
    def __init__(self, peers: list[str], connect_timeout: float, request_timeout: float = 0) -> None:
        self._timeouts = {"connect_timeout": connect_timeout, "request_timeout": request_timeout}
        self._timeout, self._where = connect_timeout, ", ".join(peers)
        self._public = peers == [PUBLIC]
        self._peers = PUBLIC_INITIAL_PEERS if self._public else peers
        self._node: Any = None

    async def join(self) -> None:
        """Does nothing if an initial peer still answers. A new daemon has no dial backoff, unlike the old one."""
        if self._node and await self._ping_initial_peers():
            return
        p2p = None
        try:
            # Many public servers can be reached only through a relay.
            options = NO_NAT_OR_RELAY | {
                "use_relay": self._public,
                "no_listen": True,
                "startup_timeout": STARTUP_TIMEOUT,
            }
            p2p = await P2P.create(self._peers, dht_mode="client", host_maddrs=None, **options)
            node = await DHTNode.create(p2p, initial_peers=self._peers, client_mode=True, wait_timeout=self._timeout)
        except Exception as error:
            if p2p:
                await p2p.shutdown()
            raise Unreachable(f"no peer of the swarm answers at {self._where} ({_explain(error)})") from error
        old, self._node = self._node, node
        if old:
            await old.p2p.shutdown()

    async def leave(self) -> None:
        await self._node.p2p.shutdown()

    async def _ping_initial_peers(self) -> bool:
        self._node.blacklist.clear()
        ids = {PeerID.from_base58(peer.rpartition("/")[2]) for peer in self._peers}
        return any(await asyncio.gather(*map(self._node.protocol.call_ping, ids)))

    async def models(self) -> dict[str, int]:
        found = await self._node.get("_petals.models", latest=True)
        records = found.value.items() if found and isinstance(found.value, dict) else ()
        sizes = {
            prefix: isinstance(record.value, dict) and record.value.get("num_blocks") for prefix, record in records
        }
        return {prefix: size for prefix, size in sizes.items() if size and isinstance(size, int)}

    async def find_servers(self, prefix: str, blocks: int, known: Iterable[ServerInfo] = ()) -> list[ServerInfo]:
        uids = [f"{prefix}.{block}" for block in range(blocks)]
        records = await _get_remote_module_infos(LOOKUPS, self._node, uids, None, None, True)
        found = {server.peer: server for server in known}
        for span in compute_spans(records, min_state=ServerState.OFFLINE).values():
            about, peer = span.server_info, span.peer_id.to_base58()
            free = about.cache_tokens_left  # It counts keys and values, for each block.
            weights = about.torch_dtype if about.quant_type in (None, "none") else about.quant_type
            found[peer] = ServerInfo(
                peer,
                span.start,
                span.end,
                about.state.name.lower(),
                about.public_name,
                blocks_per_second=about.inference_rps,
                free_tokens=free and free // (2 * max(1, span.length)),
                rewinds={wire.VERSION, wire.REWINDS} <= set((about.version or "").split()),
                weights=weights if (weights or "").isalnum() else "unknown",  # Any peer may have made it up.
            )
        return await asyncio.gather(*(self._ping(server) for server in found.values() if server.state != "offline"))

    async def _ping(self, server: ServerInfo) -> ServerInfo:
        """A server's record outlives it by minutes."""
        delay = await ping(PeerID.from_base58(server.peer), None, self._node, wait_timeout=self._timeout)
        return replace(server, state="unreachable") if math.isinf(delay) else replace(server, round_trip=delay)

    def hop(self, prefix: str, span: RemoteSpan, length: int) -> "PetalsHop":
        return PetalsHop(self._node, self._timeouts, prefix, span, length)


class PetalsHop:
    def __init__(self, node: Any, timeouts: dict[str, float], prefix: str, span: RemoteSpan, length: int) -> None:
        self._server, self._timeouts = span.server, timeouts
        self._node, self._peer = node, PeerID.from_base58(span.server.peer)
        self._uid = " ".join(f"{prefix}.{block}" for block in range(span.start, span.server.end))
        self._opening = {"max_length": length, "points": 0.0, "active_adapter": None}
        self._position = 0
        self._stream: tuple[asyncio.StreamReader, asyncio.StreamWriter] | None = None

    async def step(self, states: Tensor, start: int = 0, long_rope: bool = False) -> Tensor:
        metadata: dict[str, Any] = {} if self._stream else dict(self._opening)
        if start != self._position:
            assert self._server.rewinds  # Any other would pass over the field, and give wrong text.
            metadata[wire.START] = start
        if long_rope:
            metadata[wire.LONG_ROPE] = True
        self._position = start + states.shape[1]
        request = ExpertRequest(
            uid=self._uid,
            tensors=[serialize_torch_tensor(states), *NO_PROMPTS_OR_BEAMS],
            metadata=MSGPackSerializer.dumps(metadata) if metadata else b"",
        )
        timer = "connect_timeout"
        try:
            if self._stream is None:
                async with asyncio.timeout(self._timeouts[timer]):
                    self._stream = (await self._node.p2p.call_binary_stream_handler(self._peer, wire.INFERENCE))[1:]
            timer = "request_timeout"
            wire.send(self._stream[1], request)
            reply, refusal = await self._receive(self._stream[0])
            if reply is None:
                raise RuntimeError(refusal.message)
            result: Tensor = deserialize_torch_tensor(reply.tensors[0])
        except TimeoutError as error:
            seconds = self._timeouts[timer]
            raise ServerFailed(self._server, f"gave no answer in {seconds:g} s (option.{timer})") from error
        except Exception as error:
            if limit := re.search(r"Cannot allocate KV cache .* max = (\d+)", str(error)):
                raise TooLong(self._server, int(limit[1])) from error
            if "Could not allocate" in str(error):
                raise CacheFull(self._server) from error
            raise ServerFailed(self._server, f"failed: {_explain(error)}") from error
        if result.shape != states.shape:
            raise ServerFailed(self._server, f"answered {list(states.shape)} with {list(result.shape)}")
        return result

    async def _receive(self, reader: asyncio.StreamReader) -> Any:
        async with asyncio.timeout(self._timeouts["request_timeout"]):
            try:
                async with asyncio.timeout(None) as alive:
                    watcher = asyncio.create_task(self._watch(alive))
                    try:
                        return await P2P.receive_protobuf(ExpertResponse, reader)
                    finally:
                        watcher.cancel()
            except TimeoutError:
                raise ConnectionError from None

    async def _watch(self, alive: asyncio.Timeout) -> None:
        """The daemon does not tell a reader that its peer has died. A ping that is refused does; a late one may only
        mean that the link is slow."""
        refused, timeout = 0, self._timeouts["connect_timeout"]
        while refused < MAX_REFUSED_PINGS:
            await asyncio.sleep(PING_INTERVAL / (1 + refused))
            began = time.monotonic()
            failed = math.isinf(await ping(self._peer, None, self._node, wait_timeout=timeout))
            refused = refused + 1 if failed and time.monotonic() - began < timeout else 0
        alive.reschedule(0)

    async def close(self) -> None:
        """Hangs up, which frees the server's cache, and waits for no answer."""
        if self._stream:
            self._stream[1].close()


def _explain(error: Exception) -> str:
    if isinstance(error, EOFError | ConnectionError):
        return "the connection was closed"
    text = re.sub(r"^Daemon failed to start: [\d/: ]*", "", str(error))
    return " ".join(text.split())[:200] or type(error).__name__
