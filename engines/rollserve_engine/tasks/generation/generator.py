"""Generates for many prompts at once with `generate()`, so that each gets the text that it would get alone."""

import contextvars
import functools
import logging
import queue
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ...generation.tokenizer import Tokenizer
from ...metadata.architectures import eos_ids, rope_length_cap
from ...schemas.request import InvalidRequest
from ..forward import agree
from ..inputs import check_length, clip_text, truncate_ids
from ..progress import report_progress
from ..text import DEFAULT_MAX_LENGTH, PROBE_TEXT, position_limit
from .completion import CompletionState, TokenizedPrompt
from .options import GenerationOptions

log = logging.getLogger("rollserve.tasks")

BATCH_ROWS = 32  # beams included
BATCH_TOKENS = 32_768
SAMPLING = ("temperature", "top_k", "top_p", "min_p", "typical_p")
# Turns off what the model's generation config would otherwise add to the choices made here.
NEUTRAL = {
    **dict.fromkeys((*SAMPLING, "max_length", "min_length", "min_new_tokens", "stop_strings", "penalty_alpha")),
    **dict.fromkeys(("eos_token_id", "length_penalty", "early_stopping", "max_time", "prompt_lookup_num_tokens")),
    "do_sample": False,
    "num_beams": 1,
    "num_return_sequences": 1,
    "repetition_penalty": 1.0,
    "return_dict_in_generate": False,
}

# Making one reads the whole vocabulary, and StreamingUtils makes a generator for each call.
_wrap_tokenizer = functools.lru_cache(maxsize=4)(Tokenizer)


class StreamClosed(Exception):
    """Unwinds `generate()` when nobody reads any more."""


class SamplingProcessor:
    """The last logits processor: it picks each row's token, and leaves `generate()` no other."""

    def __init__(self, batch: list[CompletionState], on_step: Callable[[], None]) -> None:
        self._batch, self._on_step = batch, on_step

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        chosen = scores.argmax(1)
        for row, completion in enumerate(self._batch):
            if completion.finished:
                continue
            if not scores[row, chosen[row]] < torch.inf:
                raise RuntimeError("the model produced NaN or infinite logits; option.dtype=fp32 may help")
            if not completion.sampler.takes_the_best:
                chosen[row] = completion.sampler.choose(scores[row])
            completion.push(int(chosen[row]))
        self._on_step()
        return torch.full_like(scores, -torch.inf).scatter_(1, chosen[:, None], 0.0)

    def finished(self, input_ids: Tensor, scores: Tensor, **_: Any) -> Tensor:
        return input_ids.new_tensor([completion.finished for completion in self._batch], dtype=torch.bool)


class BatchGenerator:
    def __init__(self, model: Any, tokenizer: Any, patterns: Sequence[re.Pattern[str]] = ()) -> None:
        self._model, self._tokenizer, self._patterns = model, tokenizer, patterns
        self._wrapped_tokenizer = _wrap_tokenizer(tokenizer)
        self.defaults: dict[str, Any] = model.generation_config.to_diff_dict()
        self.vocabulary: int = model.config.get_text_config(decoder=True).vocab_size
        eos = self.defaults.get("eos_token_id")
        self.defaults["eos_token_id"] = eos_ids(eos, tokenizer.eos_token_id, self.vocabulary)
        self.is_encoder_decoder = bool(model.config.is_encoder_decoder)
        self._context = position_limit(model) or DEFAULT_MAX_LENGTH
        self._shared_context = min(self._context, rope_length_cap(model.config.to_dict()) or self._context)
        self._pad_id = tokenizer.pad_token_id if tokenizer.pad_token_id in range(self.vocabulary) else 0
        self._pads = True
        self.may_yield = False

    def probe(self) -> None:
        """Find out whether padding, or another generation between two steps, changes this model's scores.

        Both do for some models that keep a state.
        """
        short = self._tokenizer(PROBE_TEXT)["input_ids"]

        def scores(*prompts: list[int]) -> Tensor:
            output = self._generate(prompts, max_new_tokens=1, output_logits=True, return_dict_in_generate=True)
            return torch.as_tensor(output.logits[0][0])

        self._pads = agree(scores(short), scores(short, short * 3), self._model.dtype)
        if not self._pads:
            log.info("Padding changes this model's outputs, so only prompts of equal length share a forward")

        def second_scores(between: Callable[[], object]) -> Tensor:
            output = self._generate(
                [short], between, max_new_tokens=2, output_logits=True, return_dict_in_generate=True
            )
            return torch.as_tensor(output.logits[-1][0])

        alone = second_scores(lambda: None)
        with suppress(RuntimeError, IndexError):
            interrupted = second_scores(lambda: self._generate([short[::-1]], max_new_tokens=2))
            self.may_yield = agree(alone, interrupted, self._model.dtype)
        if not self.may_yield:
            log.info("This model keeps a generation's state in itself, so requests wait for a long one to end")

    def prompts(
        self, name: str, text: str, options: GenerationOptions, index: int, truncate: bool = False
    ) -> list[TokenizedPrompt]:
        """One for each text that is wanted of the request's `index`th input. Raises InvalidRequest."""
        ids = self._encode(name, text, options, truncate)
        start = self.defaults.get("decoder_start_token_id", self.defaults.get("bos_token_id", self._pad_id))
        decoder_ids = [start] if self.is_encoder_decoder else ids
        if options.max_length and options.max_length <= len(decoder_ids):
            raise InvalidRequest(
                f"`{name}` has {len(decoder_ids)} tokens, but `max_length`, which counts them, "
                f"is {options.max_length}; set `max_new_tokens`",
                "max_length",
            )
        wanted = options.max_length - len(decoder_ids) if options.max_length else options.parameters.max_new_tokens
        maximum = min(wanted, self._context - len(decoder_ids))
        minimum = max(options.parameters.min_tokens, options.min_length - len(decoder_ids))
        # A forced end-of-text token is the only choice at the last step.
        minimum = min(minimum, maximum - 1 if self._forces_end else maximum)
        parameters = replace(options.parameters, max_new_tokens=maximum, min_tokens=minimum)
        # With the client's seed a prompt gets the text that it would get alone. Without, every text has its own.
        seed = parameters.seed + (0 if options.seed_given else index * options.copies)
        return [
            TokenizedPrompt(
                ids, decoder_ids, replace(parameters, seed=seed + (copy if options.beams == 1 else 0)), options, copy
            )
            for copy in range(options.copies)
        ]

    def _encode(self, name: str, text: str, options: GenerationOptions, truncate: bool) -> list[int]:
        room = self._context if self.is_encoder_decoder else self._context - 1
        bound = f"the model's context holds {self._context}{'' if self.is_encoder_decoder else ', output included'}"
        keeps_end = 0 < (options.parameters.truncate or 0) <= room
        side = self._tokenizer.truncation_side if truncate else "left" if keeps_end else None
        text = clip_text(name, text, self._tokenizer, room, side, bound)
        encode = functools.partial(self._tokenizer.encode, text, add_special_tokens=options.add_special_tokens)
        if truncate:
            kept = room if self.is_encoder_decoder else room - min(options.parameters.max_new_tokens - 1, room // 2)
            ids = encode(truncation=True, max_length=min(kept, self._tokenizer.model_max_length))
        else:
            ids = encode(verbose=False)
        if options.parameters.truncate:
            ids = truncate_ids(ids, options.parameters.truncate, "left", self._tokenizer.all_special_ids)
        check_length(name, len(ids), room, bound=bound)
        return list(ids)

    @property
    def _forces_end(self) -> bool:
        return self.defaults.get("forced_eos_token_id") is not None

    def start(self, prompts: Sequence[TokenizedPrompt]) -> list[CompletionState]:
        return [CompletionState(prompt, self._wrapped_tokenizer, self._patterns) for prompt in prompts]

    def complete(self, completions: Sequence[CompletionState], on_step: Callable[[], None] = lambda: None) -> None:
        """`on_step` is called whenever texts may have grown. It may raise, to stop."""
        for batch in self._batches(completions):
            if batch[0].prompt.options.beams > 1:
                self._beam_search(batch)
                on_step()
                continue
            processor = SamplingProcessor(batch, on_step)
            self._generate(
                [completion.prompt.ids for completion in batch],
                self._report_progress,
                processor,
                stopping_criteria=transformers.StoppingCriteriaList([processor.finished]),
                max_new_tokens=max(completion.prompt.parameters.max_new_tokens for completion in batch),
                **batch[0].prompt.options.generate_kwargs,
            )

    def _report_progress(self) -> None:
        report_progress(self.may_yield)

    def stream(self, prompts: Sequence[TokenizedPrompt], first: list[str] | None = None) -> Iterator[list[str]]:
        """Each step's new text for each prompt, after `first`. A thread generates while the reader waits."""
        if first:
            yield first
        completions = self.start(prompts)
        sent = [0] * len(completions)
        steps: queue.SimpleQueue[list[str] | BaseException | None] = queue.SimpleQueue()
        resume: queue.SimpleQueue[bool] = queue.SimpleQueue()

        def on_step() -> None:
            steps.put([completion.text[length:] for completion, length in zip(completions, sent, strict=True)])
            sent[:] = [len(completion.text) for completion in completions]
            if not resume.get():
                raise StreamClosed

        def work() -> None:
            try:
                self.complete(completions, on_step)
                steps.put(None)
            except BaseException as error:
                steps.put(error)

        thread = threading.Thread(target=contextvars.copy_context().run, args=[work], name="generate", daemon=True)
        thread.start()
        try:
            while (step := steps.get()) is not None:
                if isinstance(step, BaseException):
                    raise step
                yield step
                resume.put(True)
        finally:
            resume.put(False)
            thread.join()

    def _beam_search(self, batch: list[CompletionState]) -> None:
        prompts = [completion.prompt for completion in batch if completion.prompt.beam_index == 0]
        first = prompts[0]
        samples = bool(first.parameters.temperature)

        def after_forward() -> None:
            with torch.random.fork_rng(enabled=samples):  # Another search may draw numbers meanwhile.
                self._report_progress()

        with torch.random.fork_rng(enabled=samples):
            if samples:
                torch.manual_seed(first.parameters.seed % 2**63)
            found = self._generate(
                [prompt.ids for prompt in prompts], after_forward, **self._beam_search_options(first)
            )
        for completion, ids in zip(batch, found[:, len(first.decoder_ids) :].tolist(), strict=True):
            for token_id in ids:
                if not completion.finished:
                    completion.push(token_id)

    def _beam_search_options(self, prompt: TokenizedPrompt) -> dict[str, Any]:
        options, parameters = prompt.options, prompt.parameters
        sampling = {name: getattr(parameters, name) for name in SAMPLING} | {"do_sample": True}
        # Near 0 these give transformers NaN or an error.
        sampling |= {name: max(sampling[name], 1e-4) for name in ("temperature", "typical_p")}
        return {
            "num_beams": options.beams,
            "num_return_sequences": options.copies,
            "max_new_tokens": parameters.max_new_tokens,
            "min_new_tokens": parameters.min_tokens or None,
            "repetition_penalty": parameters.repetition_penalty,
            "eos_token_id": [*options.eos_ids, *parameters.stop_token_ids] or None,
            **(sampling if parameters.temperature else {}),
            **options.generate_kwargs,
        }

    def _batches(self, completions: Sequence[CompletionState]) -> list[list[CompletionState]]:
        groups: dict[str, list[list[CompletionState]]] = {}
        for completion in sorted(completions, key=lambda completion: len(completion.prompt.ids)):
            batches = groups.setdefault(self._batch_key(completion.prompt), [])
            # The results of one beam search stay together. The sort is stable, so they follow one another.
            follows = completion.prompt.options.beams > 1 and completion.prompt.beam_index > 0
            if batches and (follows or self._fits([*batches[-1], completion])):
                batches[-1].append(completion)
            else:
                batches.append([completion])
        return [batch for batches in groups.values() for batch in batches]

    def _batch_key(self, prompt: TokenizedPrompt) -> str:
        """Equal for prompts that can share a call of `generate()`."""
        options = prompt.options
        shared = self._beam_search_options(prompt) if options.beams > 1 else options.generate_kwargs
        # These rules read the prompt, and would take padding for a part of it.
        rules = ("no_repeat_ngram_size", "bad_words_ids", "num_beams", "forced_bos_token_id")
        reads_prompt = shared.get("encoder_no_repeat_ngram_size") or (
            not self.is_encoder_decoder and (any(map(shared.get, rules)) or self._forces_end)
        )
        length = len(prompt.ids) if reads_prompt or not self._pads else None
        return repr((shared, length, self._forces_end and prompt.parameters.max_new_tokens))

    def _fits(self, batch: list[CompletionState]) -> bool:
        prompts = [completion.prompt for completion in batch]
        options = prompts[0].options
        if options.beams > 1 and prompts[0].parameters.temperature:  # It draws from torch's one generator.
            return False
        rows = len(prompts) if options.beams == 1 else options.beams * sum(prompt.beam_index == 0 for prompt in prompts)
        steps = max(prompt.parameters.max_new_tokens for prompt in prompts)
        # A finished row is still computed, so the longest prompt must have room for the longest text.
        positions = max(len(prompt.decoder_ids) for prompt in prompts) + steps
        tokens = rows * (max(len(prompt.ids) for prompt in prompts) + steps)
        return rows <= BATCH_ROWS and tokens <= BATCH_TOKENS and positions <= self._shared_context

    def _generate(
        self,
        prompts: Sequence[list[int]],
        after_forward: Callable[[], object] = lambda: None,
        processor: SamplingProcessor | None = None,
        **options: Any,
    ) -> Any:
        def process(input_ids: Tensor, scores: Tensor) -> Tensor:
            after_forward()
            return processor(input_ids, scores) if processor else scores

        def padded(rows: list[Tensor], value: int) -> Tensor:
            side = "right" if self.is_encoder_decoder else "left"
            return pad_sequence(rows, batch_first=True, padding_value=value, padding_side=side).to(self._model.device)

        ids = [torch.tensor(prompt) for prompt in prompts]
        return self._model.generate(
            input_ids=padded(ids, self._pad_id),
            attention_mask=padded([torch.ones_like(row) for row in ids], 0),
            pad_token_id=self._pad_id,
            logits_processor=transformers.LogitsProcessorList([process]),
            **NEUTRAL | options,
        )
