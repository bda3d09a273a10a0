"""A vector for each text, equal to sentence-transformers' own, or one for each token."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import transformers

from ...schemas.fields import Fields, show
from ...schemas.openai.embeddings import asks_for_embeddings, parse_embeddings
from ...schemas.request import InvalidRequest
from ..checkpoint import TaskCheckpoint
from ..forward import Row, Tensors, Work
from ..inputs import check_characters, check_length, open_body, read_text, read_texts, reject_unread, truncate_ids
from ..text import DEFAULT_MAX_LENGTH, PROBE_TEXT, LengthLimit, TextTask, as_tensors, position_limit
from .sentence_modules import SentenceModules, normalize
from .token_ids import check_own_ids

STATES = "last_hidden_state"
MAX_NUMBERS = 8_000_000  # in a reply with a vector for each token
BESIDE_INPUTS = ("normalize", "prompt_name", "dimensions")  # where clients of Text Embeddings Inference put them


@dataclass(frozen=True)
class EmbeddingOptions:
    length: LengthLimit
    prompt: str
    normalize: bool
    dimensions: int | None
    truncates_ids: bool  # only on request, whereas a text is truncated by default


class Embedding(TextTask):
    def __init__(self, name: str, checkpoint: TaskCheckpoint) -> None:
        self._modules = SentenceModules(checkpoint)
        # T5 and similar models have a class for the encoder alone, and their embedding checkpoints hold no decoder.
        has_encoder = type(checkpoint.config) in transformers.MODEL_FOR_TEXT_ENCODING_MAPPING and hasattr(
            checkpoint.config, "num_decoder_layers"
        )
        auto_class = transformers.AutoModelForTextEncoding if has_encoder else transformers.AutoModel
        super().__init__(name, checkpoint, auto_class, (STATES,), unused=("pooler.",))
        self._limit = min(self._modules.max_length or self.max_length, position_limit(self.model) or DEFAULT_MAX_LENGTH)
        inputs = self.encode("probe", LengthLimit(self._limit, truncate=True), PROBE_TEXT)
        probe = Row(inputs, lambda outputs: outputs[STATES][0])
        states = self.forward.run([probe])[probe]
        self._token_width, self._width = states.shape[1], len(self._modules.pool(states))

    @property
    def token_limit(self) -> int:
        return self._limit

    def prepare(self, document: Any) -> Work:
        if asks_for_embeddings(document):
            return self._prepare_openai(Fields("the body", document))
        entries, parameters = open_body(document, self.name)
        if beside := {name: document[name] for name in BESIDE_INPUTS if name in document}:
            parameters = Fields("`parameters`", beside | (document.get("parameters") or {}))
        return self._prepare_inputs(entries, parameters)

    def _prepare_inputs(self, entries: list[Any], parameters: Fields) -> Work:
        options = self._read_options(parameters, parameters.integer("dimensions", minimum=1, maximum=self._width))
        reject_unread(parameters, self.name)
        return Work(self._rows(read_texts(entries), options))

    def _prepare_openai(self, body: Fields) -> Work:
        request = parse_embeddings(body, self._width)
        options = self._read_options(body, request.dimensions)
        reject_unread(body, "an embeddings request")
        inputs = {f"input[{index}]": entry for index, entry in enumerate(request.inputs)}
        check_characters(sum(len(read_text(name, text)) for name, text in inputs.items() if isinstance(text, str)))
        if as_ids := {name: ids for name, ids in inputs.items() if isinstance(ids, list)}:
            if body.text("prompt_name"):
                raise InvalidRequest("`prompt_name` cannot be applied to token ids; send text", "prompt_name")
            check_own_ids(as_ids, self.tokenizer, len(self.model.get_input_embeddings().weight))
        work = Work(self._rows(inputs, options))
        work.finish = partial(request.reply, tokens=sum(row.tokens for row in work.rows))
        return work

    def _read_options(self, fields: Fields, dimensions: int | None) -> EmbeddingOptions:
        prompts, name = self._modules.prompts, fields.text("prompt_name")
        if name is not None and name not in prompts:
            known = ", ".join(prompts) or "none"
            raise InvalidRequest(f"the model has no prompt named {show(name)}; it has {known}", "prompt_name")
        asked = fields.flag("normalize", "normalize_embeddings", "use_activation")
        length = self.read_length(fields, truncate=True, limit=self._limit)
        if kept := self._read_kept_tokens(fields):
            length = replace(length, limit=kept, truncate=True)
        return EmbeddingOptions(
            length,
            prompts.get(name or self._modules.default_prompt or "") or "",
            self._modules.normalizes if asked is None else asked,
            dimensions,
            truncates_ids=length.truncate and bool(kept or fields.find("truncation", "max_length")[1]),
        )

    def _read_kept_tokens(self, fields: Fields) -> int | None:
        """As in vLLM, -1 stands for as many as the model reads."""
        name = "truncate_prompt_tokens"
        if fields.integer(name) == -1:
            return self._limit
        kept = fields.integer(name, minimum=self.tokenizer.num_special_tokens_to_add() + 1)
        return kept and min(kept, self.max_length)

    def _rows(self, inputs: Mapping[str, str | list[int]], options: EmbeddingOptions) -> Iterator[Row]:
        prompt_ids = self._encode("prompt", options.prompt, options)["input_ids"][0].tolist() if options.prompt else []
        prompt_tokens = len(prompt_ids) - bool(prompt_ids and prompt_ids[-1] in self.tokenizer.all_special_ids)
        for name, entry in inputs.items():
            if isinstance(entry, str):
                yield Row(
                    self._encode(name, options.prompt + entry, options), partial(self._pool, options, prompt_tokens)
                )
            else:
                yield Row(self._from_ids(name, entry, options), partial(self._pool, options, 0))

    def _encode(self, name: str, text: str, options: EmbeddingOptions) -> Tensors:
        return self.encode(name, options.length, text.lower() if self._modules.lower_case else text)

    def _from_ids(self, name: str, ids: list[int], options: EmbeddingOptions) -> Tensors:
        length = options.length
        if options.truncates_ids:
            side = length.side or self.tokenizer.truncation_side
            ids = truncate_ids(ids, length.limit, side, self.tokenizer.all_special_ids)
        check_length(name, len(ids), length.limit)
        fields = {"input_ids": ids, "attention_mask": [1] * len(ids), "token_type_ids": [0] * len(ids)}
        return as_tensors({name: fields[name] for name in fields if name in self.tokenizer.model_input_names})

    @torch.inference_mode()
    def _pool(self, options: EmbeddingOptions, prompt_tokens: int, outputs: Tensors) -> list[float]:
        vector = self._modules.pool(outputs[STATES][0], prompt_tokens)[: options.dimensions]
        vector = normalize(vector) if options.normalize else vector
        # sentence-transformers truncates to a checkpoint's own `truncate_dim` last; OpenAI truncates first.
        return vector[: options.dimensions or self._modules.dimensions].tolist()


class FeatureExtraction(Embedding):
    """As in DJL: a vector for each token, but in async mode one for each text."""

    def __init__(self, name: str, checkpoint: TaskCheckpoint) -> None:
        super().__init__(name, checkpoint)
        self._pools = checkpoint.settings.async_mode

    def _prepare_inputs(self, entries: list[Any], parameters: Fields) -> Work:
        if self._pools:
            return super()._prepare_inputs(entries, parameters)
        length = self.read_nested_length(parameters, "tokenize_kwargs")
        rows = (
            Row(self.encode(name, length, text), lambda outputs: outputs[STATES].tolist())
            for name, text in read_texts(entries).items()
        )
        return Work(rows, max_tokens=MAX_NUMBERS // self._token_width)
