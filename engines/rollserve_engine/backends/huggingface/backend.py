"""The default back end: it loads a runner and a cache, and runs each step's chunks as one forward."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any, Self

import torch

from ...generation import batch_sampler
from ...generation.backend import Backend, Capacity, LoadError, Report, Result
from ...generation.defaults import GenerationDefaults
from ...generation.scheduling.sliding_window import longest_chunk
from ...generation.sequence import Chunk
from ...generation.speculation.draft_model import DraftModel
from ...generation.speculation.speculator import PromptLookup
from ...generation.tokenizer import Tokenizer
from ...kernels.interface import BLOCK_SIZE
from ...metadata.architectures import eos_ids
from ...protocol.base import Message
from ...protocol.config import EngineConfig
from ...protocol.control import LoadProgress
from ...runners import gpu
from ...runners.base import PagedRunner, Runner, StateLost, flatten
from ...runners.checking import TOLERANCE
from ...runners.fallback.runner import FallbackRunner
from ...runners.loader import Loader, open_device
from ...runners.open_checkpoint import open_checkpoint
from ...runners.tensor_parallel import TensorParallelGroup
from .cache_size import size_cache
from .images import ImageSupport

log = logging.getLogger(__name__)

# Prompt tokens per step: enough to keep the arithmetic busy, few enough that running streams barely pause.
PREFILL_TOKENS = {"cpu": 192, "cuda": 2048}
LONG_PREFILL_CHUNK = 20  # tokens per step while others decode; on a CPU it can make a step three times as long
IDLE_BLOCKS = 64  # bounds the prefix cache at first, where memory is taken only as it is used
DEFAULT_DRAFT_LENGTH = 7
DRAFTED_SEQUENCES = 2  # In a larger batch, a draft model costs more than it gains.
DRAFT_CALL_COST = 0.03  # a draft step's fixed overhead, as a share of the main model's step
# What generate() would take from generation_config.json and we do not, each with the value that does nothing.
UNAPPLIED = {
    **dict.fromkeys(("num_beams", "repetition_penalty"), 1),
    **dict.fromkeys(("do_sample", "min_length", "min_new_tokens", "no_repeat_ngram_size", "forced_eos_token_id"), 0),
    **dict.fromkeys(("bad_words_ids", "suppress_tokens"), 0),
}
ENCODER_DECODER_APPLIES = ("min_length", "min_new_tokens", "no_repeat_ngram_size", "forced_eos_token_id")


def _log_unapplied(generation_config: Any, applied: Collection[str]) -> None:
    changed = {name: value for name, value in generation_config.to_diff_dict().items() if name not in applied}
    if names := [name for name, neutral in UNAPPLIED.items() if (changed.get(name) or neutral) != neutral]:
        advice = "; option.rolling_batch=disable gives beam search" if "num_beams" in names else ""
        log.info("The checkpoint's generation settings %s are not applied%s", ", ".join(names), advice)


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
    return DEFAULT_DRAFT_LENGTH if config.device == "cpu" or config.draft_path else 0


def _loader_class(config: EngineConfig) -> type[Loader]:
    if not config.lora:
        return Loader
    from ...runners.lora.loading import LoraLoader  # PEFT takes seconds to import.

    return LoraLoader


class HuggingFaceBackend(Backend):
    @classmethod
    def load(cls, config: EngineConfig, report: Report) -> Self:
        return cls(config, report, TensorParallelGroup())

    @torch.inference_mode()
    def __init__(self, config: EngineConfig, report: Report, tp_group: TensorParallelGroup) -> None:
        torch.set_num_threads(config.threads)
        report(LoadProgress("reading the tokenizer"))
        device = open_device(config.device)
        checkpoint = open_checkpoint(config.model_path, config.trust_remote_code, config.adapter_path)
        checkpoint.check_runners_can_serve()
        tokenizer = checkpoint.open_tokenizer()
        self.tokenizer = Tokenizer(tokenizer)
        loader = _loader_class(config)(checkpoint, tokenizer, config, device, report, tp_group)
        prefill_tokens = config.prefill_tokens or PREFILL_TOKENS[device.type]
        vision = ImageSupport(checkpoint, tokenizer, config)
        self.runner = runner = loader.build_runner(prefill_tokens + vision.bidirectional_tokens + config.max_batch_size)
        self.images = vision.load(runner, loader.weight_dtype, report)
        self.why_no_images = vision.why_not
        if config.lora:
            self._offer_adapters(loader, runner)

        max_chunk = longest_chunk(prefill_tokens, vision.bidirectional_tokens)
        size, max_length = size_cache(config, checkpoint.config, runner, tp_group, max_chunk)
        graphs, window = False, None
        if isinstance(runner, PagedRunner):
            cache = runner.allocate(size)
            window = runner.cache_layout.window if size.window_blocks else None
            if device.type == "cuda":
                graphs = gpu.prepare(runner, cache, loader.probe, TOLERANCE[runner.kernels.dtype], config, report)
        self.samples_on_device = device.type == "cuda"
        self.capacity = Capacity(
            size.blocks,
            BLOCK_SIZE,
            max_length,
            prefill_tokens,
            loader.probe.vocabulary_size,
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
        )

        eos = eos_ids(loader.generation_config.eos_token_id, tokenizer.eos_token_id, self.capacity.vocabulary_size)
        self.eos_token_ids = frozenset(eos)
        if self.capacity.encodes_prompt:
            self.generation_defaults = GenerationDefaults.of_encoder_decoder(loader.generation_config)
        _log_unapplied(loader.generation_config, ENCODER_DECODER_APPLIES if self.capacity.encodes_prompt else ())
        precisions = f"{loader.describe_weights()}, {runner.kernels.cache_dtype} cache".replace("torch.", "")
        unbatched = " (unbatched)" if isinstance(runner, FallbackRunner) and not runner.batches else ""
        features = f"{tp_group.description}{runner.name} runner{unbatched}, {runner.kernels.description}"
        features += ", CUDA graphs" if graphs else ""
        features += ", LoRA" if self.adapters else ""
        features += ", images" if self.images else ""
        self.description = f"{checkpoint.config.model_type}, {features}, {precisions}"
        self._submitted: Sequence[Chunk] = ()

        report(LoadProgress("warming up"))
        runner.announce(0, 1)
        (result,) = self._compute([Chunk(0, [0], 0, [0], 1)])
        if self.samples_on_device and result.logits is not None:
            batch_sampler.warm_up(result.logits)
        if result.logits is not None:
            self.draw_tokens = runner.kernels.sampler(result.logits.shape[1])
        runner.release(0)
        self.parameters, self.weight_bytes = loader.parameters, loader.weight_bytes
        if self.capacity.draft_length:
            self.drafters = [PromptLookup()]
            drafts_for_itself = config.draft_int4 and not (config.int4 or checkpoint.quantization)
            if (config.draft_path or drafts_for_itself) and config.rank == 0:
                self.drafters = [*self.drafters, self._load_draft_model(config, report)]
        runner.set_threads(config.threads)

    def _offer_adapters(self, loader: Any, runner: Any) -> None:
        if loader.lora_unsupported_reason:
            self.why_no_adapters = loader.lora_unsupported_reason
        else:
            self.adapters = runner

    def _load_draft_model(self, config: EngineConfig, report: Report) -> DraftModel:
        def report_draft(message: Message) -> None:
            if isinstance(message, LoadProgress):
                message = replace(message, phase=f"draft model: {message.phase}")
            report(message)

        own = replace(config, model_path=config.draft_path, adapter_path=None) if config.draft_path else config
        own = replace(own, int4=True, int8=False) if config.draft_int4 else own
        own = replace(own, draft_path=None, draft_int4=False, speculative_length=0, lora=False, max_images=0)
        own = replace(own, ranks=1, split_over=[], runner="auto", cache_tokens=None, trims_windows=False)
        own = replace(own, max_length=self.capacity.max_length, max_batch_size=DRAFTED_SEQUENCES)
        try:
            draft = HuggingFaceBackend.load(own, report_draft)
            if reason := _why_no_drafts(draft.runner):
                raise LoadError(reason)
            if draft.tokenizer.original.get_vocab() != self.tokenizer.original.get_vocab():
                raise LoadError("its tokenizer is not the main model's")
        except LoadError as error:
            raise LoadError(f"option.speculative_draft_model: {error}") from error
        cost = draft.weight_bytes / self.weight_bytes + DRAFT_CALL_COST  # Reading the weights bounds a small step.
        log.info("The draft model is %s; one of its tokens costs about %.2f steps", draft.description, cost)
        return DraftModel(draft, cost, self.capacity.vocabulary_size)

    def set_threads(self, threads: int) -> None:
        self.runner.set_threads(threads)
        if self.images:
            self.images.threads = threads
        for drafter in self.drafters:
            drafter.set_threads(threads)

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
