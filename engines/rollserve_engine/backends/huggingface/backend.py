"""The default back end: it loads a runner and a cache, and runs each step's chunks as one forward."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Self, cast

import torch

from ...generation import batch_sampler
from ...generation.backend import Adapters, Backend, Capacity, LoadError, Report, Result
from ...generation.scheduling.back_off import StepOutOfMemory
from ...generation.scheduling.sliding_window import longest_chunk
from ...generation.sequence import Chunk
from ...generation.speculation.draft_model import DraftModel
from ...generation.speculation.speculator import PromptLookup
from ...generation.tokenizer import Tokenizer
from ...kernels.interface import BLOCK_SIZE
from ...metadata.machine import is_out_of_memory
from ...protocol.base import Message
from ...protocol.config import EngineConfig
from ...protocol.control import LoadProgress
from ...runners.base import PagedRunner, Runner, StateLost, flatten, open_device
from ...runners.tensor_parallel import TensorParallelGroup
from .cache_size import size_cache
from .images import ImageSupport
from .model import LoadedModel, ModelFiles
from .prefix_store import checkpoint_key, open_prefix_store

log = logging.getLogger(__name__)

# Prompt tokens per step: enough to keep the arithmetic busy, few enough that running streams barely pause.
PREFILL_TOKENS = {"cpu": 192, "cuda": 2048}
LONG_PREFILL_CHUNK = 20  # tokens per step while others decode; on a CPU it can make a step three times as long
HEAVY_ROWS = 12  # On a CPU, so many nearly fill the arithmetic, and take about three times as long as one.
IDLE_BLOCKS = 64  # bounds the prefix cache at first, where memory is taken only as it is used
DEFAULT_DRAFT_LENGTH = 7
DRAFTED_SEQUENCES = 2  # In a larger batch, a draft model costs more than it gains.
DRAFT_CALL_COST = 0.03  # a draft step's fixed overhead, as a share of the main model's step


def _why_no_drafts(runner: Runner) -> str | None:
    if not isinstance(runner, PagedRunner):
        return "the fallback runner cannot drop rejected draft tokens from its cache"
    return "recurrent state cannot go back to before a rejected draft token" if runner.cache_layout.states else None


def _draft_length(config: EngineConfig, runner: Runner) -> int:
    if reason := _why_no_drafts(runner):
        if config.speculative_length or config.draft_path or config.draft_int4:
            log.warning("Speculation is off: %s", reason)
        return 0
    if config.speculative_length is not None:
        return config.speculative_length
    return DEFAULT_DRAFT_LENGTH if config.device == "cpu" or config.draft_path or config.draft_int4 else 0


def _load_model(
    files: ModelFiles, config: EngineConfig, max_rows: int, report: Report, tp_group: TensorParallelGroup
) -> LoadedModel:
    def first_load(report: Report) -> LoadedModel:
        files.tokenizer  # noqa: B018 - It reports the slow imports.
        from .first_load import load_checkpoint

        torch.set_num_threads(config.threads)
        return load_checkpoint(files, config, max_rows, report, tp_group)

    if config.packed_cache and config.device == "cpu" and not config.split_over:
        from .cached_load import CachedLoad, cache_kernels, may_be_cached

        cache_kernels(config.packed_cache)
        if may_be_cached(files, config):
            return CachedLoad(files, config, max_rows, report, tp_group).run(config.packed_cache, first_load)
    return first_load(report)


class HuggingFaceBackend(Backend):
    @classmethod
    def load(cls, config: EngineConfig, report: Report) -> Self:
        return cls(config, report, TensorParallelGroup())

    @torch.inference_mode()
    def __init__(self, config: EngineConfig, report: Report, tp_group: TensorParallelGroup) -> None:
        device, files = open_device(config.device), ModelFiles(config, report)
        checkpoint = checkpoint_key(config)
        prefill_tokens, vision = config.prefill_tokens or PREFILL_TOKENS[device.type], ImageSupport(files, config)
        max_rows = prefill_tokens + vision.bidirectional_tokens + config.max_batch_size
        self._model = model = _load_model(files, config, max_rows, report, tp_group)
        self.runner, self.tokenizer = model.runner, Tokenizer(model.tokenizer)
        info, runner = model.info, model.runner
        self.images = vision.load(runner, info.weight_dtype, report)
        self.why_no_images = vision.why_not
        if config.lora:
            self._offer_adapters(model)

        max_chunk = longest_chunk(prefill_tokens, vision.bidirectional_tokens)
        size, max_length = size_cache(config, info.text_config, runner, tp_group, max_chunk)
        graphs, window = False, None
        if isinstance(runner, PagedRunner):
            self._cache = cache = runner.allocate(size)
            window = runner.cache_layout.window if size.window_blocks else None
            if model.probe:  # as after every load on a GPU
                from ...runners import gpu

                graphs = gpu.is_gpu(device) and gpu.prepare(runner, cache, model.probe, config, report)
        self.samples_on_device = device.type == "cuda"
        self.capacity = Capacity(
            size.blocks,
            BLOCK_SIZE,
            max_length,
            prefill_tokens,
            info.vocabulary_size,
            shares_prefixes=isinstance(runner, PagedRunner),
            gentle_chunk=LONG_PREFILL_CHUNK if device.type == "cpu" and not config.prefill_tokens else None,
            idle_blocks=IDLE_BLOCKS if device.type == "cpu" and not config.cache_tokens else None,
            encodes_prompt=runner.decoder_start is not None,
            decoder_start_id=runner.decoder_start,
            draft_length=_draft_length(config, runner),
            short_rope_length=runner.short_rope_length,
            sliding_window=window,
            window_blocks=size.window_blocks,
            state_slots=size.state_slots,
            bidirectional_tokens=vision.bidirectional_tokens,
            # The fallback runner would copy its cache whenever the sequences take turns.
            heavy_rows=HEAVY_ROWS if device.type == "cpu" and isinstance(runner, PagedRunner) else None,
        )

        self.eos_token_ids, self.generation_defaults = frozenset(info.eos_token_ids), info.generation_defaults
        self.parameters, self.weight_bytes = info.parameters, info.weight_bytes
        self.mapped_from, self.mapped_bytes = model.mapped_from, model.mapped_bytes
        self.description = self._describe(tp_group, graphs)
        if checkpoint:
            self.prefix_store = open_prefix_store(config, checkpoint, runner, (self.description, window))
        self._submitted: Sequence[Chunk] = ()
        # A mapped model has just run its probe.
        self.draw_tokens = runner.kernels.sampler(model.logits_width or self._warm_up(report))
        if self.capacity.draft_length:
            self.drafters = [PromptLookup()]
            drafts_for_itself = config.draft_int4 and not (config.int4 or info.is_quantized)
            if (config.draft_path or drafts_for_itself) and config.rank == 0:
                self.drafters = [*self.drafters, self._load_draft_model(config, report)]
        runner.set_threads(config.threads)

    def _describe(self, tp_group: TensorParallelGroup, graphs: bool) -> str:
        runner, info = self.runner, self._model.info
        unbatched = "" if getattr(runner, "batches", True) else " (unbatched)"
        features = {"CUDA graphs": graphs, "LoRA": self.adapters, "images": self.images}
        parts = [info.model_type, f"{tp_group.description}{runner.name} runner{unbatched}", runner.kernels.description]
        parts += [*filter(features.get, features), info.weights, f"{runner.kernels.cache_dtype} cache"]
        return ", ".join(parts).replace("torch.", "")

    def _warm_up(self, report: Report) -> int:
        """Returns the width of the logits."""
        report(LoadProgress("warming up"))
        self.runner.announce(0, 1)
        (result,) = self._compute([Chunk(0, [0], 0, [0], 1)])
        self.runner.release(0)
        assert result.logits is not None
        if self.samples_on_device:
            batch_sampler.warm_up(result.logits)
        return result.logits.shape[1]

    def _offer_adapters(self, model: LoadedModel) -> None:
        if model.why_no_adapters:
            self.why_no_adapters = model.why_no_adapters
        else:
            self.adapters = cast(Adapters, model.runner)

    def _load_draft_model(self, config: EngineConfig, report: Report) -> DraftModel:
        def report_draft(message: Message) -> None:
            if isinstance(message, LoadProgress):
                message = replace(message, phase=f"draft model: {message.phase}")
            report(message)

        own = replace(config, model_path=config.draft_path, adapter_path=None) if config.draft_path else config
        own = replace(own, int4=True, int8=False) if config.draft_int4 else own
        own = replace(own, draft_path=None, draft_int4=False, speculative_length=0, lora=False, max_images=0)
        own = replace(
            own, ranks=1, split_over=[], runner="auto", cache_tokens=None, trims_windows=False, prefix_cache=None
        )
        own = replace(own, max_length=self.capacity.max_length, max_batch_size=DRAFTED_SEQUENCES)
        try:
            draft = HuggingFaceBackend.load(own, report_draft)
            if reason := _why_no_drafts(draft.runner):
                raise LoadError(reason)
            if draft.tokenizer.original.get_vocab() != self.tokenizer.original.get_vocab():
                raise LoadError("its tokenizer is not the main model's")
        except LoadError as error:
            raise LoadError(f"option.speculative_draft_model: {error}") from error
        self.mapped_bytes += draft.mapped_bytes
        cost = draft.weight_bytes / self.weight_bytes + DRAFT_CALL_COST  # Reading the weights bounds a small step.
        log.info("The draft model is %s; one of its tokens costs about %.2f steps", draft.description, cost)
        return DraftModel(draft, cost, self.capacity.vocabulary_size)

    def set_threads(self, threads: int) -> None:
        self.runner.set_threads(threads)
        if self.images:
            self.images.threads = threads
        for drafter in self.drafters:
            drafter.set_threads(threads)

    def cached_tensors(self, kind: int, block: int) -> list[torch.Tensor]:
        return self._cache.tensors(kind, block)

    def announce(self, sequence_id: int, prompt_length: int, max_length: int) -> None:
        self.runner.announce(sequence_id, prompt_length)

    def release(self, sequence_id: int) -> None:
        self.runner.release(sequence_id)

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
            if is_out_of_memory(error):
                raise StepOutOfMemory(str(error) or type(error).__name__) from error
            if len(chunks) == 1 or isinstance(error, StateLost):
                log.exception("The forward pass failed")
                reason = f"the forward pass failed: {type(error).__name__}: {error}"
                return [Result(chunk.id, error=reason) for chunk in chunks]
        return [result for chunk in chunks for result in self._step([chunk])]

    def _compute(self, chunks: Sequence[Chunk]) -> list[Result]:
        kernels = self.runner.kernels
        logits = self.runner.forward(flatten(chunks, kernels.device))
        best: Sequence[tuple[int, float] | None] = [None] * len(logits)
        if len(logits) and not self.samples_on_device:
            best = list(zip(*kernels.argmax_with_logprob(logits), strict=True))
        results, end = [], 0
        for chunk in chunks:
            start, end = end, end + chunk.logit_count
            results.append(
                Result(chunk.id, logits[start:end], best[end - 1], None, best[start : end - 1])
                if end > start
                else Result(chunk.id)
            )
        return results
