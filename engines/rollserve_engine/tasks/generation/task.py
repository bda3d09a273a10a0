"""Text generation, and its forms for encoder-decoders, for which transformers 5 has no pipelines."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from ...generation.backend import LoadError
from ...metadata.tasks import LANGUAGE_PAIR, task_family
from ...schemas.fields import Fields, checked_text, show
from ...schemas.request import MAX_INPUTS, InvalidRequest
from ..base import BatchingTask, TaskRequest
from ..checkpoint import TaskCheckpoint
from ..inputs import open_body, read_texts, read_truncation, reject_unread
from ..progress import report_progress
from .completion import TokenizedPrompt
from .generator import BatchGenerator
from .options import LENGTHS, GenerationOptions, merge, read_options

RESULT_KEYS = {"summarization": "summary_text", "translation": "translation_text"}


@dataclass(frozen=True)
class PromptBatch:
    prompts: list[TokenizedPrompt]
    echoes: list[str]  # what each result begins with


class GenerationTask(BatchingTask[PromptBatch]):
    def __init__(self, name: str, checkpoint: TaskCheckpoint) -> None:
        self.name, self._settings = name, checkpoint.settings
        self._key = RESULT_KEYS.get(task_family(name), "generated_text")
        is_encoder_decoder = checkpoint.config.is_encoder_decoder
        if task_family(name) in RESULT_KEYS and not is_encoder_decoder:
            raise LoadError(f"{name} needs an encoder-decoder; for this model use option.task=text-generation")
        self.tokenizer = checkpoint.files.open_tokenizer()
        self.model = checkpoint.open_for_task(name, checkpoint.files.generating_class())
        self._generator = BatchGenerator(self.model, self.tokenizer, self._settings.stop_patterns)
        self._generator.probe()
        preset = _preset(name, checkpoint.config)
        self._prefix = preset.get("prefix") or ""
        self._defaults = self._generator.defaults | preset
        multilingual = task_family(name) == "translation" and Languages.known_to(self.tokenizer)
        self._languages = Languages(name, self.tokenizer, self._defaults) if multilingual else None
        try:
            read_options(merge({}, self._defaults), self._generator.vocabulary)
        except InvalidRequest as error:
            raise LoadError(f"the model's generation config cannot be used: {error}") from None

    def prepare(self, document: Any, streamed: bool = False) -> PromptBatch:
        entries, _ = open_body(document, self.name, MAX_INPUTS)
        # As in DJL, a decoder's stream does not take its length from the model's config.
        defaults = self._defaults | dict.fromkeys(
            LENGTHS if streamed and not self._generator.is_encoder_decoder else ()
        )
        values = merge(document.get("parameters") or {}, defaults)
        options, fields = read_options(values, self._generator.vocabulary, streamed=streamed)
        if (count := len(entries) * max(options.copies, options.beams)) > MAX_INPUTS:
            raise InvalidRequest(f"the request asks for {count} texts, beams included; the limit is {MAX_INPUTS}")
        echo = fields.flag("return_full_text")
        if echo is None:
            echo = not self._generator.is_encoder_decoder and (not streamed or self._settings.streams_prompt)
        truncate = read_truncation(fields, default=False)
        if self._languages:
            options = self._languages.choose(fields, options)
        reject_unread(fields, self.name)

        work = PromptBatch([], [])
        for index, (name, text) in enumerate(read_texts(entries).items()):
            if index:
                # Another request would change the source language.
                report_progress(self._generator.may_yield and not self._languages)
            prompts = self._generator.prompts(name, self._prefix + checked_text(name, text), options, index, truncate)
            work.prompts.extend(prompts)
            work.echoes.extend([text if echo else ""] * len(prompts))
        return work

    def compute(self, works: list[PromptBatch]) -> list[Any]:
        started = [self._generator.start(work.prompts) for work in works]
        self._generator.complete([completion for completions in started for completion in completions])
        return [
            [{self._key: echo + completion.text} for echo, completion in zip(work.echoes, completions, strict=True)]
            for work, completions in zip(works, started, strict=True)
        ]

    def stream(self, request: TaskRequest) -> Iterator[list[str]] | None:
        asked = None
        if isinstance(request.document, dict):
            body = Fields("the body", request.document)
            outer, inner = body.flag("stream"), body.nested("parameters").flag("stream")
            asked = inner if outer is None else outer
        if not (self._settings.streams if asked is None else asked):
            return None
        work = self.prepare(request.document, streamed=True)
        return self._generator.stream(work.prompts, work.echoes if any(work.echoes) else None)


def _preset(task: str, config: Any) -> dict[str, Any]:
    """T5's config.json has a prefix and generation parameters for each task that it was trained on."""
    presets = getattr(config, "task_specific_params", None) or {}
    if task_family(task) not in RESULT_KEYS:
        return {}
    pairs = [name for name in presets if LANGUAGE_PAIR.fullmatch(name)]
    if task_family(task) == "translation" and pairs and task not in presets:
        raise LoadError(f"option.task must name the languages; this model knows {', '.join(pairs)}")
    return dict(presets.get(task, {}))


class Languages:
    """The source and target of a translation, for a model of many languages such as NLLB, M2M-100 or mBART-50."""

    @staticmethod
    def known_to(tokenizer: Any) -> bool:
        return bool(getattr(tokenizer, "src_lang", None))

    def __init__(self, task: str, tokenizer: Any, defaults: Mapping[str, Any]) -> None:
        self._tokenizer = tokenizer
        self._ids: dict[str, int] = getattr(tokenizer, "lang_code_to_id", None) or tokenizer.get_added_vocab()
        self._codes: dict[str, str] = {code.lower(): code for code in self._ids}  # option.task is read in lower case
        self._has_default_target = defaults.get("forced_bos_token_id") is not None
        pair = LANGUAGE_PAIR.fullmatch(task)
        self._source: str = pair[1] if pair else tokenizer.src_lang
        self._target = pair[2] if pair else None
        if pair and (unknown := [code for code in pair.groups() if code.lower() not in self._codes]):
            raise LoadError(f"option.task names the language {unknown[0]!r}, which the tokenizer does not know")

    def choose(self, fields: Fields, options: GenerationOptions) -> GenerationOptions:
        """Also sets the tokenizer to the source language, until the next request."""
        self._tokenizer.src_lang = self._code("src_lang", fields.text("src_lang") or self._source)
        if target := fields.text("tgt_lang") or self._target:
            first_token = self._ids[self._code("tgt_lang", target)]
            return replace(options, generate_kwargs=options.generate_kwargs | {"forced_bos_token_id": first_token})
        if not (self._has_default_target or "forced_bos_token_id" in options.generate_kwargs):
            raise InvalidRequest("this model knows many languages: name one as `tgt_lang`", "tgt_lang")
        return options

    def _code(self, name: str, value: str) -> str:
        if value.lower() not in self._codes:
            example = self._codes.get(self._source.lower(), self._source)
            raise InvalidRequest(f"`{name}` must be a language's code, such as {example}, not {show(value)}", name)
        return self._codes[value.lower()]
