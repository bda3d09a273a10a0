"""Reranking as Cohere, Jina and Text Embeddings Inference (TEI) ask for it, and vLLM's scores of pairs."""

import math
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from .fields import Fields, checked_text, show
from .request import InvalidRequest

MAX_DOCUMENTS = 2048
NO_EFFECT = ("user", "request_id", "priority", "cache_salt")
# vLLM has renamed the two sides of a score twice.
FIRSTS, SECONDS = ("text_1", "queries", "data_1"), ("text_2", "documents", "items", "data_2")


def asks_for_ranking(document: object) -> bool:
    return isinstance(document, dict) and "inputs" not in document and "query" in document


def asks_for_scores(document: object) -> bool:
    return isinstance(document, dict) and not document.keys() & {"inputs", "query"} and bool(document.keys() & FIRSTS)


def sigmoid(logit: float) -> float:
    return 1 / (1 + math.exp(-logit)) if logit >= 0 else 1 - 1 / (1 + math.exp(logit))


def _text(name: str, value: object) -> str:
    """An index often holds an empty document, which should not fail the rest."""
    if not isinstance(value, str):
        raise InvalidRequest(f"`{name}` must be a string, not {show(value)}", name)
    return value and checked_text(name, value)


def _entries(name: str, value: object) -> list[Any]:
    if not isinstance(value, list) or not value:
        raise InvalidRequest(f"`{name}` must be a list of at least one text, not {show(value)}", name)
    if len(value) > MAX_DOCUMENTS:
        raise InvalidRequest(f"`{name}` has {len(value)} entries; the limit is {MAX_DOCUMENTS}", name)
    return value


class PairsRequest(ABC):
    """Pairs of a query and a document, by the name that an error gives each."""

    pairs: dict[str, tuple[str, str]]

    def __init__(self, body: Fields) -> None:
        body.find(*NO_EFFECT)
        self.model = body.text("model") or ""
        self.document_tokens = body.integer("max_tokens_per_doc", minimum=0) or None
        self.raw = bool(body.flag("raw_scores")) or body.flag("use_activation", "activation") is False

    @abstractmethod
    def reply(self, logits: Sequence[float], tokens: int) -> Any: ...


class RankingRequest(PairsRequest):
    def __init__(self, body: Fields) -> None:
        super().__init__(body)
        query = checked_text("query", body.find("query")[1])
        name, value = body.find("documents", "texts")
        self._as_tei, self._documents = name == "texts", _entries(name, value)
        self._top_n = body.integer("top_n", "top_k", minimum=0) or None
        self._returns_documents = bool(body.flag("return_documents", "return_text"))
        if (body.integer("max_chunks_per_doc", minimum=0) or 1) > 1:
            message = "`max_chunks_per_doc` above 1 is not supported: a long document is truncated, so send its chunks"
            raise InvalidRequest(message, "max_chunks_per_doc")
        keys = body.find("rank_fields")[1] or ["text"]
        keys = [checked_text("rank_fields", key) for key in _entries("rank_fields", keys)]
        named = ((f"{name}[{index}]", entry) for index, entry in enumerate(self._documents))
        self.pairs = {name: (query, self._read_document(name, entry, keys)) for name, entry in named}

    @staticmethod
    def _read_document(name: str, entry: object, keys: list[str]) -> str:
        if not isinstance(entry, dict):
            return _text(name, entry)
        present = [key for key in dict.fromkeys(keys) if entry.get(key) is not None]
        if not present:
            raise InvalidRequest(f"`{name}` has no {show(keys[0])}; name the fields to read in `rank_fields`", name)
        return "\n".join(_text(f"{name}.{key[:60]}", entry[key]) for key in present)

    def reply(self, logits: Sequence[float], tokens: int) -> Any:
        order = sorted(range(len(logits)), key=lambda index: -logits[index])[: self._top_n]
        results = [self._result(index, logits[index] if self.raw else sigmoid(logits[index])) for index in order]
        if self._as_tei:
            return results
        return {
            "id": f"rerank-{uuid.uuid4().hex}",
            "model": self.model,
            "results": results,
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
            "meta": {"tokens": {"input_tokens": tokens, "output_tokens": 0}},
        }

    def _result(self, index: int, score: float) -> dict[str, Any]:
        result: dict[str, Any] = {"index": index, "score" if self._as_tei else "relevance_score": score}
        if self._returns_documents:
            given = self._documents[index]
            as_object = given if isinstance(given, dict) else {"text": given}
            result |= {"text": given} if self._as_tei else {"document": as_object}
        return result


class ScoreRequest(PairsRequest):
    def __init__(self, body: Fields, *, gives_logits: bool) -> None:
        """`gives_logits`: the checkpoint asks for no activation."""
        super().__init__(body)
        self.raw |= gives_logits
        (first_name, firsts), (name, seconds) = (self._read_side(*body.find(*names)) for names in (FIRSTS, SECONDS))
        if len(firsts) not in (1, len(seconds)):
            counts = f"`{first_name}` has {len(firsts)} texts and `{name}` has {len(seconds)}"
            raise InvalidRequest(f"{counts}; give one for all, or one for each", first_name)
        self.pairs = {f"{name}[{index}]": (firsts[index % len(firsts)], text) for index, text in enumerate(seconds)}

    @staticmethod
    def _read_side(name: str, value: object) -> tuple[str, list[str]]:
        entries = _entries(name, [value] if isinstance(value, str) else value)
        return name, [_text(f"{name}[{index}]", entry) for index, entry in enumerate(entries)]

    def reply(self, logits: Sequence[float], tokens: int) -> Any:
        scores = logits if self.raw else map(sigmoid, logits)
        return {
            "id": f"score-{uuid.uuid4().hex}",
            "object": "list",
            "created": int(time.time()),
            "model": self.model,
            "data": [{"index": index, "object": "score", "score": score} for index, score in enumerate(scores)],
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens, "completion_tokens": 0},
        }
