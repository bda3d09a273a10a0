"""A swarm as a back end. Each sequence has a session of its own, and all of them run on one event loop."""

import asyncio
import contextlib
import json
import logging
import os
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Self

import torch
from torch import Tensor

from ...generation.backend import Backend, Capacity, LoadError, Report, Result
from ...generation.sequence import Chunk
from ...metadata.architectures import eos_ids
from ...metadata.petals import TOKENIZER_VARIABLE, context_length
from ...protocol.base import Message
from ...protocol.config import EngineConfig
from ...protocol.control import Coverage, LoadProgress
from ...protocol.generate import Advanced, Preempted
from . import shims
from .model_parts import ClientModel
from .session import InferenceSession, SessionState
from .swarm import URGENT_INTERVAL, HopError, Network, Swarm, SwarmError, Unreachable
from .tokenizer import open_tokenizer

log = logging.getLogger(__name__)

POLL = 0.05  # the longest that a new request or a cancellation waits for the step loop
PREFILL_TOKENS, BLOCK_SIZE = 256, 16
TOO_LONG = 2**31 - 1  # A server tells its limit only to one who asks for more.


@dataclass
class Flight:
    session: InferenceSession
    step: asyncio.Task[Tensor] | None = None
    queued: bool = False  # as far as the front end knows


class PetalsBackend(Backend):
    @classmethod
    def load(cls, request: EngineConfig, report: Report) -> Self:
        assert request.swarm
        report(LoadProgress("importing Petals"))
        shims.apply()
        from .network import PetalsNetwork

        network = PetalsNetwork(
            request.swarm.initial_peers, request.swarm.connect_timeout, request.swarm.request_timeout
        )
        return cls(request, report, network, Path(os.environ[TOKENIZER_VARIABLE]))

    def __init__(self, request: EngineConfig, report: Report, network: Network, tokenizer: Path) -> None:
        assert request.swarm
        assert request.swarm.dht_prefix
        torch.set_num_threads(request.threads)
        report(LoadProgress("reading the embeddings"))
        folder = Path(request.model_path)
        config = json.loads((folder / "config.json").read_bytes())
        self._model = ClientModel(folder, config, torch.device(request.device), request.dtype)
        self.tokenizer, tokenizer_eos = open_tokenizer(tokenizer)
        file, vocabulary_size = folder / "generation_config.json", self._model.vocabulary_size
        eos = (json.loads(file.read_bytes()) if file.is_file() else config).get("eos_token_id")
        self.eos_token_ids = frozenset(eos_ids(eos, tokenizer_eos, vocabulary_size))

        self._flights: dict[int, Flight] = {}
        self._coverage: Coverage | None = None  # as the front end knows it
        self._landed: SimpleQueue[tuple[Chunk, asyncio.Task[Tensor]]] = SimpleQueue()
        self._swarm = swarm = Swarm(network, request.swarm.dht_prefix, config, request.swarm.route_timeout)
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, name="swarm", daemon=True).start()
        asyncio.run_coroutine_threadsafe(self._connect(request.swarm.route_timeout, report), self._loop).result()
        self._watching = asyncio.run_coroutine_threadsafe(swarm.watch(), self._loop)

        max_length = min(filter(None, [context_length(config), request.max_length, request.cache_tokens]))
        if (allowed := min(swarm.limits.values(), default=max_length)) < max_length:
            log.warning("Sequences are limited to %d tokens, not %d: a server allows no more", allowed, max_length)
            max_length = allowed
        # The blocks are only counted. The cache is the servers', and they say when it is full.
        blocks = -(-max_length // BLOCK_SIZE) * request.max_batch_size
        blocks = min(blocks, -(-request.cache_tokens // BLOCK_SIZE)) if request.cache_tokens else blocks
        prefill_tokens = request.prefill_tokens or PREFILL_TOKENS
        self.capacity = Capacity(blocks, BLOCK_SIZE, max_length, prefill_tokens, vocabulary_size, shares_prefixes=False)
        self.description = f"{config['model_type']}, Petals, {swarm.blocks} blocks under the prefix {swarm.prefix}"
        self.keep_alive()

    async def _connect(self, route_timeout: float, report: Report) -> None:
        """A swarm that lacks blocks may get them later, but an address at which nobody answers is likely wrong."""
        swarm, deadline = self._swarm, time.monotonic() + route_timeout
        report(LoadProgress("joining the swarm"))
        while True:
            try:
                await swarm.network.join()
                break
            except Unreachable as error:
                if time.monotonic() > deadline:
                    raise LoadError(
                        f"option.initial_peers: {error}; tried for {route_timeout:g} s (option.route_timeout). "
                        "`rollserve swarm up` starts a swarm"
                    ) from error
                await asyncio.sleep(URGENT_INTERVAL)
        report(LoadProgress("finding a route through the swarm"))
        await swarm.survey()
        while swarm.trouble and time.monotonic() < deadline:
            await asyncio.sleep(URGENT_INTERVAL)
            await swarm.survey()
        if route := swarm.route():
            log.info("The route is %s", " -> ".join(str(leg.holder) for leg in route))
            # This opens the connections too.
            probe = InferenceSession(swarm, self._model.embed, 0, TOO_LONG, 1)
            with contextlib.suppress(HopError):
                await probe.try_route(route, TOO_LONG)
            await probe.close()

    def announce(self, sequence_id: int, prompt_length: int, max_length: int) -> None:
        session = InferenceSession(
            self._swarm, self._model.embed, prompt_length, max_length, self.capacity.prefill_tokens
        )
        self._flights[sequence_id] = Flight(session)

    def submit(self, chunks: Sequence[Chunk]) -> None:
        for chunk in chunks:
            self._loop.call_soon_threadsafe(self._begin, self._flights[chunk.id], chunk)

    def _begin(self, flight: Flight, chunk: Chunk) -> None:
        flight.step = self._loop.create_task(flight.session.step(chunk.tokens))
        flight.step.add_done_callback(lambda step: self._landed.put((chunk, step)))

    def release(self, sequence_id: int) -> None:
        if flight := self._flights.pop(sequence_id, None):
            asyncio.run_coroutine_threadsafe(self._end(flight), self._loop)

    async def _end(self, flight: Flight) -> None:
        if flight.step:
            flight.step.cancel()
            await asyncio.wait([flight.step])
        await flight.session.close()

    def collect(self) -> list[Result]:
        landed = []
        with contextlib.suppress(Empty):
            landed.append(self._landed.get(timeout=POLL))
            while True:
                landed.append(self._landed.get_nowait())
        self.keep_alive()
        results, scored = [], []
        for chunk, step in landed:
            if error := _error_of(step):
                results.append(Result(chunk.id, error=error))
            elif chunk.logit_count:
                scored.append((chunk.id, step.result()[0, -chunk.logit_count :].float()))
            else:
                results.append(Result(chunk.id))
        if scored:  # The head is read once for all that have landed.
            ids, rows = zip(*scored, strict=True)
            results += map(Result, ids, self._model.logits(torch.cat(rows)).split([len(part) for part in rows]))
        return results

    def take_notices(self) -> list[Message]:
        notices: list[Message] = []
        for sequence_id, flight in self._flights.items():
            state, was_queued = flight.session.state, flight.queued
            flight.queued = state is SessionState.QUEUED
            if flight.queued != was_queued or state is SessionState.ROUTING:
                notices.append((Preempted if flight.queued else Advanced)(sequence_id))
        return notices

    def take_coverage(self) -> Coverage | None:
        known, self._coverage = self._coverage, self._swarm.coverage
        return None if self._coverage is known else self._coverage

    def set_threads(self, threads: int) -> None:
        torch.set_num_threads(threads)

    def keep_alive(self) -> None:
        self.trouble = self._swarm.trouble


def _error_of(step: asyncio.Task[Tensor]) -> str | None:
    if step.cancelled():
        return "cancelled"
    error = step.exception()
    if error is None or isinstance(error, SwarmError):
        return None if error is None else str(error)
    log.error("A step through the swarm failed", exc_info=error)
    return f"{type(error).__name__}: {error}"
