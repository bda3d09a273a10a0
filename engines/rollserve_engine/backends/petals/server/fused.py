"""A server whose blocks run on our kernels. It is one process, which announces itself in Petals' DHT as theirs do."""

import asyncio
import logging
import time
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import uvloop
from hivemind import get_dht_time
from hivemind.dht import DHTNode
from hivemind.p2p import P2PDaemonError
from petals.data_structures import ModelInfo, ServerInfo, ServerState
from petals.utils.dht import _declare_active_modules

from ....generation.backend import LoadError
from ....metadata.petals import block_count, context_length
from ....protocol.config import CacheDirectory
from ....runners.base import open_device
from ...huggingface.cached_load import cache_kernels
from ..model.blocks import BlockRunner, load_blocks
from ..model.reference import Reference
from ..shims import NO_NAT_OR_RELAY
from .arguments import RECORD_SECONDS, UPDATE_PERIOD, OnReady, ServerArguments
from .handler import TransformerConnectionHandler
from .sessions import Sessions

log = logging.getLogger(__name__)

GPU_CACHE_SHARE = 0.5  # of the free memory: the most for a cache whose size was not given
TIMED_STEPS = 4


class Announcer:
    def __init__(self, node: Any, arguments: ServerArguments, reference: Reference) -> None:
        self._node, self._prefix = node, arguments.prefix
        self._model = ModelInfo(num_blocks=block_count(reference.config))
        self._uids = [f"{arguments.prefix}.{block}" for block in arguments.blocks]
        self._changed = asyncio.Lock()  # A record must not be overtaken by an older one.
        self.info = ServerInfo(
            state=ServerState.JOINING,
            throughput=1.0,
            start_block=arguments.start,
            end_block=arguments.end,
            public_name=reference.signature,
            torch_dtype=str(reference.weight_dtype).removeprefix("torch."),
            quant_type="int4"
            if reference.int4
            else "int8"
            if arguments.int8
            else "quantized"
            if reference.quantized
            else "none",
            using_relay=False,
        )

    async def announce(self, state: Any = None) -> None:
        async with self._changed:
            self.info.state = self.info.state if state is None else state
            dht, expiration = (
                SimpleNamespace(num_workers=None, peer_id=self._node.peer_id),
                get_dht_time() + RECORD_SECONDS,
            )
            await _declare_active_modules(dht, self._node, self._uids, self.info, expiration)
            if self.info.state is not ServerState.OFFLINE and not self._prefix.startswith(
                "_"
            ):  # Petals' mark: unlisted
                await self._node.store("_petals.models", self._model.to_dict(), expiration, subkey=self._prefix)

    async def repeat(self) -> None:
        while True:
            try:
                await self.announce()
            except Exception as error:
                log.warning("Cannot announce the blocks: %r", error)
            await asyncio.sleep(UPDATE_PERIOD)


def _cache_tokens(arguments: ServerArguments, runner: BlockRunner, context: int) -> int:
    """A CPU's memory is taken only as it is used, and a GPU's at once."""
    tokens, kernels = arguments.cache_for(context), runner.kernels
    per_token = sum(shape.bytes(kernels.cache_dtype) for shape, _ in runner.cache_layout.attention)
    if arguments.cache_tokens or kernels.device.type != "cuda" or not per_token:
        return tokens
    return min(tokens, int(torch.cuda.mem_get_info(kernels.device)[0] * GPU_CACHE_SHARE) // per_token)


def _load(arguments: ServerArguments, reference: Reference, on_loading: Callable[[int], None]) -> Sessions:
    device = open_device(arguments.chosen_device)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    elif arguments.kernel_cache:
        cache_kernels(CacheDirectory(**arguments.kernel_cache))
    torch.set_num_threads(arguments.threads)
    where = Path(arguments.path), reference, arguments.first_block, arguments.blocks
    runner = load_blocks(*where, device, arguments.threads, arguments.int8, on_loading)
    torch.set_num_threads(1)  # Its threads would spin on the kernels' cores.
    tokens = _cache_tokens(arguments, runner, context := context_length(reference.config))
    return Sessions(runner, tokens, min(tokens, context))


async def _blocks_per_second(sessions: Sessions) -> float:
    """Clients choose their routes by this."""
    times, runner = [], sessions.runner
    for _ in range(TIMED_STEPS):
        with sessions.open(runner.blocks, 1) as session:
            began = time.perf_counter()
            await session.step(torch.ones(1, 1, runner.width))
            times.append(time.perf_counter() - began)
    return len(runner.blocks) / min(times)


async def run(
    arguments: ServerArguments, reference: Reference, on_loading: Callable[[int], None], on_ready: OnReady
) -> None:
    try:
        node = await DHTNode.create(initial_peers=arguments.peers, host_maddrs=[arguments.listen], **NO_NAT_OR_RELAY)
    except (P2PDaemonError, RuntimeError) as error:
        raise arguments.cannot_join(error) from error
    announcer, loop = Announcer(node, arguments, reference), asyncio.get_running_loop()
    announcing = asyncio.create_task(announcer.repeat())
    try:
        sessions = await asyncio.to_thread(_load, arguments, reference, on_loading)
        handler = TransformerConnectionHandler(sessions, arguments.prefix)
        announcer.info.inference_rps = await _blocks_per_second(sessions)
        announcer.info.version, announcer.info.cache_tokens_left = handler.version, handler.cache_tokens_left
        await handler.listen(node.p2p)
        await announcer.announce(ServerState.ONLINE)
        on_ready(
            node.peer_id.to_base58(),
            lambda: asyncio.run_coroutine_threadsafe(announcer.announce(ServerState.OFFLINE), loop).result(),
        )
        daemon = asyncio.ensure_future(node.p2p._child.wait())
        while not (await asyncio.wait([daemon], timeout=UPDATE_PERIOD / 2))[0]:
            announcer.info.cache_tokens_left = handler.cache_tokens_left
        raise LoadError("its libp2p daemon has ended")
    finally:
        announcing.cancel()
        if node.p2p._child.returncode is None:
            await announcer.announce(ServerState.OFFLINE)
        await node.p2p.shutdown()


def serve(
    arguments: ServerArguments, reference: Reference, on_loading: Callable[[int], None], on_ready: OnReady
) -> None:
    uvloop.run(run(arguments, reference, on_loading, on_ready))
