"""A swarm as a back end. Each sequence has a session of its own, and all of them run on one event loop."""

import asyncio
import contextlib
import json
import logging
import math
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

from ...generation.backend import ROW_COST, Backend, Capacity, LoadError, Report, Result
from ...generation.sequence import Chunk
from ...generation.speculation.speculator import PromptLookup
from ...metadata import petals
from ...metadata.description import Attention
from ...metadata.families import describe
from ...protocol.base import Message
from ...protocol.config import EngineConfig
from ...protocol.control import Coverage, LoadProgress
from ...protocol.generate import Advanced, Preempted
from ...runners.base import open_device
from ..huggingface.cached_load import cache_kernels
from . import shims
from .model.ends import load_ends, load_stock_ends
from .model.reference import Reference
from .session import InferenceSession, SessionState
from .swarm import RETRY_INTERVAL, HopError, Model, Network, Swarm, SwarmError, Unreachable
from .tokenizer import open_tokenizer

log = logging.getLogger(__name__)

POLL = 0.05  # the longest that a new request or a cancellation waits for the step loop
PREFILL_TOKENS, BLOCK_SIZE = 256, 16
DRAFT_LENGTH = 15  # Longer than in one process, since a row costs little beside a round trip.
MIN_ROW_COST = ROW_COST / 8  # A row's bytes take time too.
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
        return cls(config, report, network, Path(os.environ[petals.TOKENIZER_VARIABLE]))

    def __init__(self, config: EngineConfig, report: Report, network: Network, exported: Path) -> None:
        assert config.swarm
        assert config.swarm.dht_prefix
        torch.set_num_threads(config.threads)
        report(LoadProgress("reading the embeddings"))
        path, device = Path(config.model_path), open_device(config.device)
        if config.packed_cache and device.type == "cpu":
            cache_kernels(config.packed_cache)
        if reference := Reference.find(exported):
            self._model, model_config = load_ends(path, reference, device, config.threads), reference.config
            identity = reference.signature, reference.why_not_stock
        else:
            model_config = json.loads((path / "config.json").read_bytes())
            self._model = load_stock_ends(path, model_config, config.dtype, device, config.threads)
            identity = petals.signature(model_config), petals.misread_reason(model_config)
        self.set_threads(config.threads)
        vocabulary_size, model = self._model.vocabulary_size, Model(petals.block_count(model_config), *identity)
        self.tokenizer, eos = open_tokenizer(exported, vocabulary_size, for_users_code=config.handling is not None)
        self.eos_token_ids = frozenset(eos)
        logits = self._model.logits(self._model.embed([0], 0)[0])
        self._model.best(logits)  # The first request need not wait for a compiler.

        self._sequences: dict[int, SequenceSession] = {}
        self._coverage: Coverage | None = None  # as the front end knows it
        self._completed: SimpleQueue[tuple[Chunk, asyncio.Task[Tensor]]] = SimpleQueue()
        self._swarm = swarm = Swarm(network, config.swarm.dht_prefix, model, config.swarm.route_timeout)
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, name="swarm", daemon=True).start()
        asyncio.run_coroutine_threadsafe(self._connect(config.swarm.route_timeout, report), self._loop).result()
        self._watching = asyncio.run_coroutine_threadsafe(swarm.watch(), self._loop)

        max_length = min(filter(None, [petals.context_length(model_config), config.max_length, config.cache_tokens]))
        if (allowed := min(swarm.limits.values(), default=max_length)) < max_length:
            log.warning("Sequences are limited to %d tokens, not %d: a server allows no more", allowed, max_length)
            max_length = allowed
        # The blocks are only counted. The cache is the servers', and they say when it is full.
        blocks = -(-max_length // BLOCK_SIZE) * config.max_batch_size
        blocks = min(blocks, -(-config.cache_tokens // BLOCK_SIZE)) if config.cache_tokens else blocks
        prefill_tokens = config.prefill_tokens or PREFILL_TOKENS
        draft_length = DRAFT_LENGTH if config.speculative_length is None else config.speculative_length
        self.capacity = Capacity(
            blocks,
            BLOCK_SIZE,
            max_length,
            prefill_tokens,
            vocabulary_size,
            shares_prefixes=False,
            draft_length=draft_length,
            short_rope_length=_short_rope_length(reference) if reference else None,
        )
        self.drafters = [PromptLookup()]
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
            log.info("The route is %s", " -> ".join(f"{one} in {one.weights}" for one, _ in route))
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

    def row_cost(self, sequence_id: int, batch_size: int) -> float:
        """Every sequence shares the servers, whether or not it steps now. Rows add nothing to a round trip."""
        session = self._sequences[sequence_id].session
        if not session.rewinds:
            return math.inf
        return max(MIN_ROW_COST, ROW_COST * (1 - session.network_share)) * len(self._sequences)

    def submit(self, chunks: Sequence[Chunk]) -> None:
        for chunk in chunks:
            self._loop.call_soon_threadsafe(self._begin, self._sequences[chunk.id], chunk)

    def _begin(self, sequence: SequenceSession, chunk: Chunk) -> None:
        sequence.step = self._loop.create_task(sequence.session.step(chunk.tokens, chunk.start, chunk.long_rope))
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
                scored.append((chunk.id, step.result()[0, -chunk.logit_count :]))
            else:
                results.append(Result(chunk.id))
        if scored:  # The head is read once for all completed steps.
            ids, rows = zip(*scored, strict=True)
            logits = self._model.logits(torch.cat(rows)).float()
            best, logits, end = self._model.best(logits), logits.cpu(), 0
            for sequence_id, own in zip(ids, rows, strict=True):
                start, end = end, end + len(own)
                results.append(Result(sequence_id, logits[start:end], best[end - 1], None, best[start : end - 1]))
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
        self._model.kernels.set_threads(threads)
        torch.set_num_threads(1)  # Its threads would spin on the kernels' cores.

    def keep_alive(self) -> None:
        self.trouble = self._swarm.trouble


def _short_rope_length(reference: Reference) -> int | None:
    first = describe(reference.config).layers[0].attention
    return first.rope.short_length if isinstance(first, Attention) and first.rope else None


def _error_of(step: asyncio.Task[Tensor]) -> str | None:
    if step.cancelled():
        return "cancelled"
    error = step.exception()
    if error is None or isinstance(error, SwarmError):
        return None if error is None else str(error)
    log.error("A step through the swarm failed", exc_info=error)
    return f"{type(error).__name__}: {error}"
