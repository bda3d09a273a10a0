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
from .swarm import RETRY_INTERVAL, HopError, Network, Swarm, SwarmError, Unreachable
from .tokenizer import open_tokenizer

log = logging.getLogger(__name__)

POLL = 0.05  # the longest that a new request or a cancellation waits for the step loop
PREFILL_TOKENS, BLOCK_SIZE = 256, 16
TOO_LONG = 2**31 - 1  # A server reveals its length limit only in the error for a longer session.


@dataclass
class SequenceSession:
    session: InferenceSession
    step: asyncio.Task[Tensor] | None = None
    queued: bool = False  # as far as the front end knows


class PetalsBackend(Backend):
    @classmethod
    def load(cls, config: EngineConfig, report: Report) -> Self:
        assert config.swarm
        report(LoadProgress("importing Petals"))
        shims.apply()
        from .network import PetalsNetwork

        network = PetalsNetwork(config.swarm.initial_peers, config.swarm.connect_timeout, config.swarm.request_timeout)
        return cls(config, report, network, Path(os.environ[TOKENIZER_VARIABLE]))

    def __init__(self, config: EngineConfig, report: Report, network: Network, tokenizer: Path) -> None:
        assert config.swarm
        assert config.swarm.dht_prefix
        torch.set_num_threads(config.threads)
        report(LoadProgress("reading the embeddings"))
        folder = Path(config.model_path)
        model_config = json.loads((folder / "config.json").read_bytes())
        self._model = ClientModel(folder, model_config, torch.device(config.device), config.dtype)
        self.tokenizer, tokenizer_eos = open_tokenizer(tokenizer)
        file, vocabulary_size = folder / "generation_config.json", self._model.vocabulary_size
        eos = (json.loads(file.read_bytes()) if file.is_file() else model_config).get("eos_token_id")
        self.eos_token_ids = frozenset(eos_ids(eos, tokenizer_eos, vocabulary_size))

        self._sequences: dict[int, SequenceSession] = {}
        self._coverage: Coverage | None = None  # as the front end knows it
        self._completed: SimpleQueue[tuple[Chunk, asyncio.Task[Tensor]]] = SimpleQueue()
        self._swarm = swarm = Swarm(network, config.swarm.dht_prefix, model_config, config.swarm.route_timeout)
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, name="swarm", daemon=True).start()
        asyncio.run_coroutine_threadsafe(self._connect(config.swarm.route_timeout, report), self._loop).result()
        self._watching = asyncio.run_coroutine_threadsafe(swarm.watch(), self._loop)

        max_length = min(filter(None, [context_length(model_config), config.max_length, config.cache_tokens]))
        if (allowed := min(swarm.limits.values(), default=max_length)) < max_length:
            log.warning("Sequences are limited to %d tokens, not %d: a server allows no more", allowed, max_length)
            max_length = allowed
        # The blocks are only counted. The cache is the servers', and they say when it is full.
        blocks = -(-max_length // BLOCK_SIZE) * config.max_batch_size
        blocks = min(blocks, -(-config.cache_tokens // BLOCK_SIZE)) if config.cache_tokens else blocks
        prefill_tokens = config.prefill_tokens or PREFILL_TOKENS
        self.capacity = Capacity(blocks, BLOCK_SIZE, max_length, prefill_tokens, vocabulary_size, shares_prefixes=False)
        kind = model_config["model_type"]
        self.description = f"{kind}, Petals, {swarm.blocks} blocks under the prefix {swarm.prefix}"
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
                await asyncio.sleep(RETRY_INTERVAL)
        report(LoadProgress("finding a route through the swarm"))
        await swarm.refresh()
        while swarm.trouble and time.monotonic() < deadline:
            await asyncio.sleep(RETRY_INTERVAL)
            await swarm.refresh()
        if route := swarm.route():
            log.info("The route is %s", " -> ".join(str(span.server) for span in route))
            # This opens the connections too.
            probe = InferenceSession(swarm, self._model.embed, 0, TOO_LONG, 1)
            with contextlib.suppress(HopError):
                await probe.try_route(route, TOO_LONG)
            await probe.close()

    def announce(self, sequence_id: int, prompt_length: int, max_length: int) -> None:
        session = InferenceSession(
            self._swarm, self._model.embed, prompt_length, max_length, self.capacity.prefill_tokens
        )
        self._sequences[sequence_id] = SequenceSession(session)

    def submit(self, chunks: Sequence[Chunk]) -> None:
        for chunk in chunks:
            self._loop.call_soon_threadsafe(self._begin, self._sequences[chunk.id], chunk)

    def _begin(self, sequence: SequenceSession, chunk: Chunk) -> None:
        sequence.step = self._loop.create_task(sequence.session.step(chunk.tokens))
        sequence.step.add_done_callback(lambda step: self._completed.put((chunk, step)))

    def release(self, sequence_id: int) -> None:
        if sequence := self._sequences.pop(sequence_id, None):
            asyncio.run_coroutine_threadsafe(self._end(sequence), self._loop)

    async def _end(self, sequence: SequenceSession) -> None:
        if sequence.step:
            sequence.step.cancel()
            await asyncio.wait([sequence.step])
        await sequence.session.close()

    def collect(self) -> list[Result]:
        completed = []
        with contextlib.suppress(Empty):
            completed.append(self._completed.get(timeout=POLL))
            while True:
                completed.append(self._completed.get_nowait())
        self.keep_alive()
        results, scored = [], []
        for chunk, step in completed:
            if error := _error_of(step):
                results.append(Result(chunk.id, error=error))
            elif chunk.logit_count:
                scored.append((chunk.id, step.result()[0, -chunk.logit_count :].float()))
            else:
                results.append(Result(chunk.id))
        if scored:  # The head is read once for all completed steps.
            ids, rows = zip(*scored, strict=True)
            results += map(Result, ids, self._model.logits(torch.cat(rows)).split([len(part) for part in rows]))
        return results

    def take_notices(self) -> list[Message]:
        notices: list[Message] = []
        for sequence_id, sequence in self._sequences.items():
            state, was_queued = sequence.session.state, sequence.queued
            sequence.queued = state is SessionState.QUEUED
            if sequence.queued != was_queued or state is SessionState.ROUTING:
                notices.append((Preempted if sequence.queued else Advanced)(sequence_id))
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
