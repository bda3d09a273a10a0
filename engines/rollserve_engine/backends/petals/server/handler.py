"""Answers Petals' calls from our sessions. Inference goes from the daemon's socket straight to the batcher."""

import asyncio
import logging
from collections.abc import Collection
from contextlib import closing
from typing import Any, AsyncIterator  # noqa: UP035 - hivemind knows a stream only by this one

import torch
from hivemind import (
    P2P,
    BatchTensorDescriptor,
    MSGPackSerializer,
    deserialize_tensor_stream,
    deserialize_torch_tensor,
    serialize_torch_tensor,
)
from hivemind.p2p import ServicerBase
from hivemind.p2p.p2p_daemon import DEFAULT_MAX_MSG_SIZE
from hivemind.proto.p2pd_pb2 import RPCError
from hivemind.proto.runtime_pb2 import ExpertInfo, ExpertRequest, ExpertResponse, ExpertUID
from hivemind.utils.streaming import split_for_streaming
from petals.utils.packaging import unpack_args_kwargs
from torch import Tensor

from .. import wire
from .sessions import Refused, Session, Sessions

log = logging.getLogger(__name__)

IDLE_SECONDS = 300  # as on a stock server
ONLY_STOCK = "this server only infers, with no {}; start one with `rollserve swarm join --stock`"


def _metadata(request: Any) -> dict[str, Any]:
    metadata = MSGPackSerializer.loads(request.metadata) if request.metadata else {}
    if metadata.get("active_adapter"):
        raise Refused(f"adapter {metadata['active_adapter']} not found")
    return dict(metadata)


def _arguments(tensors: list[Tensor], metadata: dict[str, Any]) -> list[Tensor]:
    """The states, the prompts of each layer, and any `hypo_ids`. A tensor that is given twice is sent once."""
    if structure := metadata.get("args_structure"):
        tensors, _ = unpack_args_kwargs(tensors, structure)
    if len(tensors) > 1 and tensors[1] is not None and tensors[1].numel():
        raise Refused(ONLY_STOCK.format("deep prompts"))
    return [tensors[0].detach(), *tensors[2:]]


class TransformerConnectionHandler(ServicerBase):  # type: ignore[misc]
    """The calls are named after the class."""

    def __init__(self, sessions: Sessions, prefix: str) -> None:
        self._sessions, runner = sessions, sessions.runner
        self.uids = {f"{prefix}.{block}": block for block in runner.blocks}
        self.version = f"{wire.VERSION} {wire.REWINDS}" if sessions.rewinds else wire.VERSION
        self._forwarding = asyncio.Lock()

    async def listen(self, p2p: Any) -> None:
        await self.add_p2p_handlers(p2p)
        await p2p.add_binary_stream_handler(wire.INFERENCE, self._on_stream)

    @property
    def cache_tokens_left(self) -> int:
        """Petals counts keys and values, for each block."""
        return self._sessions.free_tokens * 2 * len(self.uids)

    def _blocks(self, chain: str) -> range:
        uids = chain.split(" ")
        first = self.uids.get(uids[0], 0)
        if [self.uids.get(uid) for uid in uids] != list(blocks := range(first, first + len(uids))):
            raise Refused(f"Remote peer does not serve {chain[:200]!r}")
        return blocks

    async def _on_stream(self, stream: Any, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer):
            try:
                await self._infer(reader, writer)
            except (asyncio.IncompleteReadError, ConnectionError):
                pass
            except Exception as error:
                log.log(logging.DEBUG if isinstance(error, Refused) else logging.INFO, "A session failed: %r", error)
                if not writer.is_closing():
                    wire.send(writer, RPCError(message=str(error) or type(error).__name__), P2P.ERROR_MARKER)

    async def _infer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        async def receive() -> Any:
            async with asyncio.timeout(IDLE_SECONDS):
                await writer.drain()
                request, _ = await P2P.receive_protobuf(ExpertRequest, reader)
            return request if request and request.tensors else None

        if not (request := await receive()):
            return
        blocks, rows = self._blocks(request.uid), request.tensors[0].size[0]
        with self._sessions.open(blocks, _metadata(request).get("max_length"), rows) as session:
            while request:
                wire.send(writer, ExpertResponse(tensors=[serialize_torch_tensor(await self._step(session, request))]))
                request = await receive()

    async def _step(self, session: Session, request: Any) -> Tensor:
        metadata = _metadata(request)
        states, *order = _arguments(list(map(deserialize_torch_tensor, request.tensors)), metadata)
        if wire.START in metadata:
            session.rewind(metadata[wire.START])
        if order and order[0].numel():
            session.reorder(order[0].tolist())
        return await session.step(states, bool(metadata.get(wire.LONG_ROPE)))

    async def _forward(self, request: Any, tensors: list[Tensor]) -> Any:
        blocks, states = self._blocks(request.uid), _arguments(tensors, _metadata(request))[0]
        # A client may hang up, but the cache is in use until the step ends.
        outputs = [await asyncio.shield(self._forward_one(blocks, row)) for row in states.split(1)]
        return serialize_torch_tensor(torch.cat(outputs))

    async def _forward_one(self, blocks: range, states: Tensor) -> Tensor:
        """They take turns at the cache, since a client sends all the parts of a batch at once."""
        async with self._forwarding:
            with self._sessions.open(blocks, states.shape[1]) as session:
                return await session.step(states)

    async def rpc_forward(self, request: ExpertRequest, context: Any) -> ExpertResponse:
        tensors = list(map(deserialize_torch_tensor, request.tensors))
        return ExpertResponse(tensors=[await self._forward(request, tensors)])

    async def rpc_forward_stream(
        self, requests: AsyncIterator[ExpertRequest], context: Any
    ) -> AsyncIterator[ExpertResponse]:
        first = await anext(requests)

        async def parts() -> AsyncIterator[Collection[Any]]:
            yield first.tensors
            async for request in requests:
                yield request.tensors

        output = await self._forward(first, await deserialize_tensor_stream(parts()))
        for part in split_for_streaming(output, DEFAULT_MAX_MSG_SIZE):
            yield ExpertResponse(tensors=[part])

    async def rpc_backward(self, request: ExpertRequest, context: Any) -> ExpertResponse:
        raise Refused(ONLY_STOCK.format("backward pass"))

    async def rpc_backward_stream(self, requests: AsyncIterator[ExpertRequest], context: Any) -> ExpertResponse:
        raise Refused(ONLY_STOCK.format("backward pass"))

    async def rpc_info(self, request: ExpertUID, context: Any) -> ExpertInfo:
        """A stock client takes the form of its tensors from this."""
        runner = self._sessions.runner
        states = (BatchTensorDescriptor(1, 1, runner.width, dtype=runner.kernels.dtype),)
        prompts, order = (
            BatchTensorDescriptor((), dtype=runner.kernels.dtype),
            BatchTensorDescriptor((), dtype=torch.int64),
        )
        info = {
            "version": self.version,
            "dht_client_mode": False,
            "cache_tokens_available": self.cache_tokens_left,
            "forward_schema": (states, {}),
            "outputs_schema": states,
            "keyword_names": (),
            "inference_schema": ((*states, prompts, order), {}),
        }
        return ExpertInfo(serialized_info=MSGPackSerializer.dumps(info))
