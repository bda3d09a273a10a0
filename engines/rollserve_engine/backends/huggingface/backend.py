"""A transformers checkpoint on this machine, as a back end."""

import logging
from collections.abc import Sequence
from typing import Any, Self

import torch

from ...generation.backend import Backend, Capacity, Report, Result
from ...generation.sequence import Chunk
from ...kernels.interface import BLOCK_SIZE
from ...protocol.messages import Load, LoadProgress
from .checkpoint import Checkpoint
from .loading import Loader, open_device
from .peers import Peers
from .runner import flatten
from .sizing import cache_blocks, context_length

log = logging.getLogger(__name__)

# Prompt tokens per step: enough to keep the arithmetic busy, few enough that running streams barely pause.
PREFILL_TOKENS = {"cpu": 192, "cuda": 2048}


class HuggingFaceBackend(Backend):
    @classmethod
    def load(cls, request: Load, report: Report) -> Self:
        return cls(request, report, Peers())

    @torch.inference_mode()
    def __init__(self, request: Load, report: Report, peers: Peers) -> None:
        torch.set_num_threads(request.threads)
        report(LoadProgress("reading the tokenizer"))
        device = open_device(request.device)
        checkpoint = Checkpoint(request.model_path, request.trust_remote_code)
        self.tokenizer, tokenizer_eos = checkpoint.open_tokenizer()
        loader = Loader(checkpoint, request, device, report, peers)
        prefill_tokens = request.prefill_tokens or PREFILL_TOKENS[device.type]
        self.runner = runner = loader.build_runner(prefill_tokens + request.max_batch_size)

        max_length = context_length(checkpoint.config, request, runner)
        blocks = -int(peers.largest(-cache_blocks(request, runner, max_length)))
        if blocks * BLOCK_SIZE < max_length:
            log.warning(
                "Sequences are limited to %d tokens, not %d: the cache holds no more", blocks * BLOCK_SIZE, max_length
            )
            max_length = blocks * BLOCK_SIZE
        runner.attach(runner.kernels.cache(runner.cache_shapes, blocks))
        self.capacity = Capacity(blocks, BLOCK_SIZE, max_length, prefill_tokens, loader.probe.vocabulary_size)

        eos = loader.generation_config.eos_token_id
        eos = tokenizer_eos if eos is None else eos
        listed: list[Any] = eos if isinstance(eos, list) else [eos]
        self.eos_token_ids = frozenset(id for id in listed if id in range(self.capacity.vocabulary_size))
        precisions = f"{loader.weight_dtype} weights, {runner.kernels.cache_dtype} cache".replace("torch.", "")
        how = f"{peers.description}{runner.name} runner, {runner.kernels.description}"
        self.description = f"{checkpoint.config.model_type}, {how}, {precisions}"
        self._submitted: Sequence[Chunk] = ()

        report(LoadProgress("warming up"))
        self._compute([Chunk(0, [0], 0, [0], 1)])
        # From here on torch sees only small tensors, and its threads would spin on the kernels' cores.
        torch.set_num_threads(1)

    def set_threads(self, threads: int) -> None:
        self.runner.kernels.set_threads(threads)

    def submit(self, chunks: Sequence[Chunk]) -> None:
        self._submitted = chunks

    def collect(self) -> list[Result]:
        chunks, self._submitted = self._submitted, ()
        return self._step(chunks) if chunks else []

    def _step(self, chunks: Sequence[Chunk]) -> list[Result]:
        """If the batch fails, each chunk is tried alone, so that only the cause of it fails."""
        try:
            return self._compute(chunks)
        except Exception as error:
            if len(chunks) == 1:
                log.exception("The forward pass failed")
                return [Result(chunks[0].id, error=f"the forward pass failed: {type(error).__name__}: {error}")]
        return [result for chunk in chunks for result in self._step([chunk])]

    def _compute(self, chunks: Sequence[Chunk]) -> list[Result]:
        kernels = self.runner.kernels
        logits = self.runner.forward(flatten(chunks, kernels.device))
        best = list(zip(*kernels.summarize(logits), strict=True))
        results, end = [], 0
        for chunk in chunks:
            start, end = end, end + chunk.logit_count
            results.append(Result(chunk.id, logits[start:end], best[end - 1]) if end > start else Result(chunk.id))
        return results
