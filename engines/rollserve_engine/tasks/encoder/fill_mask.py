"""The likeliest tokens for each mask in a text."""

from functools import partial
from typing import Any

import numpy
import transformers

from ...generation.backend import LoadError
from ...schemas.fields import show
from ...schemas.request import InvalidRequest
from ..checkpoint import TaskCheckpoint
from ..forward import Row, Tensors, Work, pipeline_for
from ..inputs import open_body, read_texts, read_words
from ..text import TextTask

MAX_TARGETS = 1024
MAX_PROPOSALS = 20_000  # in one reply; each repeats its whole text
BATCH_TOKENS = 1024  # every token has a score for the whole vocabulary


class FillMask(TextTask):
    def __init__(self, name: str, checkpoint: TaskCheckpoint) -> None:
        super().__init__(name, checkpoint, transformers.AutoModelForMaskedLM, batch_tokens=BATCH_TOKENS)
        if self.tokenizer.mask_token_id is None:
            raise LoadError(f"{name} needs a tokenizer with a mask token")
        self._pipeline = pipeline_for(transformers.FillMaskPipeline, self.model, tokenizer=self.tokenizer)
        self._vocabulary = self.tokenizer.get_vocab()

    def prepare(self, document: Any) -> Work:
        entries, parameters = open_body(document, self.name)
        top_k = min(parameters.integer("top_k", minimum=1) or 5, len(self._vocabulary))
        targets = parameters.find("targets")[1]
        target_ids = None if targets is None else self._target_ids(read_words("targets", targets, MAX_TARGETS))
        length = self.read_nested_length(parameters, "tokenizer_kwargs")

        def postprocess(inputs: Tensors, outputs: Tensors) -> Any:
            return self._pipeline.postprocess({**inputs, **outputs}, top_k, target_ids)

        rows, proposals = [], 0
        for name, text in read_texts(entries).items():
            inputs = self.encode(name, length, text)
            if not (masks := int((inputs["input_ids"] == self.tokenizer.mask_token_id).sum())):
                where = f" in its first {length.limit} tokens" if self.tokenizer.mask_token in text else ""
                raise InvalidRequest(f"`{name}` has no mask token, {self.tokenizer.mask_token}{where}", name)
            proposals += masks * (top_k if target_ids is None else min(top_k, len(target_ids)))
            if proposals > MAX_PROPOSALS:
                raise InvalidRequest(f"the reply would hold more than {MAX_PROPOSALS} texts; lower `top_k`", "top_k")
            rows.append(Row(inputs, partial(postprocess, inputs)))
        return Work(rows)

    def _target_ids(self, targets: list[str]) -> Any:
        """As in transformers, a word that is not in the vocabulary stands for its first token."""
        ids = set()
        for target in targets:
            known = self._vocabulary.get(target)
            tokens = self.tokenizer.encode(target, add_special_tokens=False) if known is None else [known]
            if not tokens:
                raise InvalidRequest(f"the target {show(target)} has no tokens", "targets")
            ids.add(tokens[0])
        return numpy.array(sorted(ids))
