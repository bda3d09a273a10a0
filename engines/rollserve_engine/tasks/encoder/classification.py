"""Labels for a whole text: the model's own, or those that a request brings."""

from functools import partial
from typing import Any

import transformers
from transformers.pipelines.text_classification import ClassificationFunction

from ...generation.backend import LoadError
from ...schemas.fields import Fields, show
from ...schemas.request import InvalidRequest
from ...schemas.retrieval import asks_for_ranking, asks_for_scores
from ..checkpoint import TaskCheckpoint
from ..forward import Row, Work, pipeline_for
from ..inputs import (
    MAX_WORD,
    by_name,
    check_characters,
    describe,
    open_body,
    read_choice,
    read_text,
    read_texts,
    read_words,
    reject_unread,
)
from ..text import TextTask
from .reranking import prepare_pairs

FUNCTIONS = ("softmax", "sigmoid", "none", "default")
MAX_LABELS = 256
MAX_SCORES = 1_000_000  # in one reply


def read_function(parameters: Fields) -> str | None:
    name = read_choice(parameters, "function_to_apply", FUNCTIONS)
    return None if name == "default" else name


def read_top_k(document: Any, parameters: Fields, labels: int) -> int | None:
    """As in transformers, a null asks for every label."""
    if (document.get("parameters") or {}).get("top_k", 1) is None:
        return labels
    top_k = parameters.integer("top_k", minimum=1)
    return top_k and min(top_k, labels)


class TextClassification(TextTask):
    def __init__(self, name: str, checkpoint: TaskCheckpoint) -> None:
        super().__init__(name, checkpoint, transformers.AutoModelForSequenceClassification, per_token=False)
        self._pipeline = pipeline_for(transformers.TextClassificationPipeline, self.model, tokenizer=self.tokenizer)

    def prepare(self, document: Any) -> Work:
        if asks_for_ranking(document) or asks_for_scores(document):
            return prepare_pairs(self, document)
        entries, parameters = open_body(document, self.name)
        function, labels = read_function(parameters), self.model.config.num_labels
        options: dict[str, Any] = {"function_to_apply": function and ClassificationFunction(function)}
        if top_k := read_top_k(document, parameters, labels):
            options |= {"top_k": top_k, "_legacy": False}
        if parameters.flag("return_all_scores") and not top_k:  # the older spelling: in the labels' order
            options["top_k"] = top_k = labels
        if len(entries) * (top_k or 1) > MAX_SCORES:
            raise InvalidRequest(f"the reply would hold more than {MAX_SCORES} scores; lower `top_k`", "top_k")
        length = self.read_length(parameters, truncate=False)
        reject_unread(parameters, self.name)

        pairs = {name: _read_pair(name, entry) for name, entry in by_name(entries).items()}
        check_characters(sum(len(text) + len(pair or "") for text, pair in pairs.values()))
        postprocess = partial(self._pipeline.postprocess, **options)
        return Work(Row(self.encode(name, length, *pair), postprocess) for name, pair in pairs.items())


def _read_pair(name: str, entry: object) -> tuple[str, str | None]:
    match entry:
        case str():
            return read_text(name, entry), None
        case {"text": text, **rest} if not rest:
            return read_text(f"{name}.text", text), None
        case {"text": text, "text_pair": pair} | [text, pair]:
            return read_text(f"{name}.text", text), read_text(f"{name}.text_pair", pair)
    raise InvalidRequest(f'`{name}` must be a string or {{"text": ..., "text_pair": ...}}, not {describe(entry)}', name)


class ZeroShotClassification(TextTask):
    def __init__(self, name: str, checkpoint: TaskCheckpoint) -> None:
        labels = list(checkpoint.config.label2id or ())
        if not any(label.lower().startswith("entail") for label in labels):
            raise LoadError(
                f"{name} needs a model trained on natural language inference, with `entailment` in its config.json's "
                f"label2id; this one has {', '.join(labels[:5]) or 'no labels'}"
            )
        super().__init__(name, checkpoint, transformers.AutoModelForSequenceClassification, per_token=False)
        self._pipeline = pipeline_for(transformers.ZeroShotClassificationPipeline, self.model, tokenizer=self.tokenizer)

    def prepare(self, document: Any) -> Work:
        entries, parameters = open_body(document, self.name)
        labels, template = _read_labels(parameters), _read_template(parameters)
        multi_label = bool(parameters.flag("multi_label", "multi_class"))
        length = self.read_length(parameters, truncate=True)
        reject_unread(parameters, self.name)
        texts = read_texts(entries)
        check_characters(sum(map(len, texts.values())) * len(labels))
        hypotheses = [template.replace("{}", label) for label in labels]
        for label, hypothesis in zip(labels, hypotheses, strict=True):
            if len(self.tokenizer("", hypothesis, verbose=False)["input_ids"]) >= length.limit:
                raise InvalidRequest(f"the label {show(label)} leaves no room for the text", "candidate_labels")

        def finish(outputs: list[Any]) -> list[Any]:
            scored = iter(outputs)
            return [
                self._pipeline.postprocess(
                    [{"sequence": text, "candidate_label": label, **next(scored)} for label in labels], multi_label
                )
                for text in texts.values()
            ]

        rows = (
            Row(self.encode(name, length, text, hypothesis, strategy="only_first"), dict)
            for name, text in texts.items()
            for hypothesis in hypotheses
        )
        return Work(rows, finish)


def _read_labels(parameters: Fields) -> list[str]:
    labels = parameters.find("candidate_labels")[1]
    if labels is None:
        raise InvalidRequest("`parameters` has no `candidate_labels`", "candidate_labels")
    if isinstance(labels, str):
        labels = [label.strip() for label in labels.split(",") if label.strip()]
    return read_words("candidate_labels", labels, MAX_LABELS)


def _read_template(parameters: Fields) -> str:
    """It is never given to str.format, which can be made to read attributes or to build gigabytes."""
    name = "hypothesis_template"
    template = read_text(name, parameters.text(name) or "This example is {}.", MAX_WORD).replace("{0}", "{}")
    if template.count("{}") != 1:
        raise InvalidRequest(f"`{name}` must hold one {{}} for the label, not {show(template)}", name)
    return template
