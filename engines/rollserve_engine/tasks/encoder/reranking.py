"""A cross-encoder's scores for pairs of a query and a document."""

from dataclasses import replace
from functools import partial
from typing import Any

from ...schemas.fields import Fields
from ...schemas.request import InvalidRequest
from ...schemas.retrieval import RankingRequest, ScoreRequest, asks_for_ranking
from ..forward import Row, Tensors, Work
from ..inputs import check_characters, clip_text, read_choice, read_text, reject_unread
from ..text import LengthLimit, TextTask


def prepare_pairs(task: TextTask, document: Any) -> Work:
    config, body = task.model.config, Fields("the body", document)
    if config.num_labels != 1:
        raise InvalidRequest(f"this classifier has {config.num_labels} labels, and a cross-encoder has one", "model")
    ranks = asks_for_ranking(document)
    request = RankingRequest(body) if ranks else ScoreRequest(body, gives_logits=_gives_logits(config))
    length = _read_length(task, body)
    reject_unread(body, "a rerank request" if ranks else "a score request")
    check_characters(sum(len(read_text(name, text)) for name, pair in request.pairs.items() for text in pair))

    def encode(name: str, query: str, text: str) -> Tensors:
        if request.document_tokens:
            text = _first_tokens(task.tokenizer, name, text, request.document_tokens)
        return task.encode(name, length, query, text)

    work = Work(Row(encode(name, *pair), _logit) for name, pair in request.pairs.items())
    work.finish = partial(request.reply, tokens=sum(row.tokens for row in work.rows))
    return work


def _logit(outputs: Tensors) -> float:
    return float(outputs["logits"])


def _gives_logits(config: Any) -> bool:
    """sentence-transformers has stored the activation in two places."""
    newer = (getattr(config, "sentence_transformers", None) or {}).get("activation_fn")
    return str(newer or getattr(config, "sbert_ce_default_activation_function", "")).endswith(".Identity")


def _read_length(task: TextTask, body: Fields) -> LengthLimit:
    """Beside our own fields, TEI's `truncate` and `truncation_direction`, and vLLM's `truncate_prompt_tokens`."""
    length = task.read_length(body, truncate=body.flag("truncate") is not False)
    length = replace(length, side=read_choice(body, "truncation_direction", ("left", "right")) or length.side)
    least = task.tokenizer.num_special_tokens_to_add(pair=True) + 2
    if kept := body.integer("truncate_prompt_tokens", minimum=least, unset=-1):
        length = replace(length, limit=min(kept, length.limit), truncate=True)
    return length


def _first_tokens(tokenizer: Any, name: str, text: str, count: int) -> str:
    text = clip_text(name, text, tokenizer, count, "right")
    encoding = tokenizer(text, add_special_tokens=False, return_offsets_mapping=tokenizer.is_fast, verbose=False)
    if len(encoding["input_ids"]) <= count:
        return text
    if tokenizer.is_fast:
        return text[: encoding["offset_mapping"][count - 1][1]]
    return str(tokenizer.decode(encoding["input_ids"][:count]))
