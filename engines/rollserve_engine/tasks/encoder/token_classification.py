"""A label for each token, such as the kind of name that it belongs to."""

from collections.abc import Iterator
from functools import partial
from itertools import groupby
from operator import itemgetter
from typing import Any

import transformers
from transformers.pipelines.token_classification import AggregationStrategy

from ...schemas.request import InvalidRequest
from ..checkpoint import TaskCheckpoint
from ..forward import Row, Tensors, Work, pipeline_for
from ..inputs import (
    check_length,
    open_body,
    read_choice,
    read_texts,
    read_truncation,
    read_words,
    reject_unread,
    require_special_tokens,
)
from ..progress import report_progress
from ..text import TextTask, as_tensors
from .classification import MAX_LABELS
from .windows import require_offsets, windows

STRATEGIES = ("none", "simple", "first", "average", "max")


class TokenClassification(TextTask):
    def __init__(self, name: str, checkpoint: TaskCheckpoint) -> None:
        super().__init__(name, checkpoint, transformers.AutoModelForTokenClassification)
        require_offsets(self.tokenizer, name)
        self._pipeline = pipeline_for(transformers.TokenClassificationPipeline, self.model, tokenizer=self.tokenizer)

    def prepare(self, document: Any) -> Work:
        entries, parameters = open_body(document, self.name)
        older = "simple" if parameters.flag("grouped_entities") else "none"
        strategy = AggregationStrategy(read_choice(parameters, "aggregation_strategy", STRATEGIES) or older)
        ignored = parameters.find("ignore_labels")[1]
        if ignored not in (None, []):
            ignored = read_words("ignore_labels", ignored, MAX_LABELS)
        stride = parameters.integer("stride", minimum=0, maximum=self.max_length // 2)
        if stride is not None and strategy is AggregationStrategy.NONE:
            raise InvalidRequest("`stride` needs an `aggregation_strategy`, to join the windows' results", "stride")
        truncate = read_truncation(parameters, default=True)
        require_special_tokens(parameters, self.name)
        reject_unread(parameters, self.name)

        def finish(outputs: list[tuple[str, Any]]) -> list[Any]:
            results = []
            for _, group in groupby(outputs, itemgetter(0)):
                report_progress()
                results.append(self._pipeline.postprocess([window for _, window in group], strategy, ignored))
            return results

        texts = read_texts(entries)
        return Work((row for name, text in texts.items() for row in self._rows(name, text, stride, truncate)), finish)

    def _rows(self, name: str, text: str, stride: int | None, truncate: bool) -> Iterator[Row]:
        whole = self.tokenizer(text, return_special_tokens_mask=True, return_offsets_mapping=True, verbose=False)
        count = len(whole["input_ids"])
        limit = count if truncate or stride is not None else self.max_length
        check_length(name, count, limit, "shorten it, or set `stride`")
        for window in windows(whole, 0, self.max_length, stride or 0):
            tensors = dict(as_tensors(window.fields))
            context = {key: tensors.pop(key) for key in ("special_tokens_mask", "offset_mapping")}
            yield Row(tensors, partial(_with_context, name, {"sentence": text, **context, **tensors}))
            if stride is None:
                return


def _with_context(name: str, context: dict[str, Any], outputs: Tensors) -> tuple[str, dict[str, Any]]:
    return name, {**context, **outputs}
