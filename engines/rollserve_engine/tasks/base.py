"""What every task offers to the built-in handler, and how a batch keeps one request's fault from the others."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

Work = TypeVar("Work")  # a request that has been checked and tokenized


@dataclass
class TaskRequest:
    document: Any  # the decoded body: usually {"inputs": ..., "parameters": {...}}, but it may be anything
    prompt_tokens: int | None = None  # set by a task that counts them


@dataclass
class TypedText:
    """A result that is sent as it is, and not as JSON."""

    content_type: str
    text: str


@dataclass
class TypedStream:
    """The same, in pieces."""

    content_type: str
    pieces: Iterator[str]


class Task(ABC):
    takes_files = False  # as a form's part or as the whole body, whatever its content type
    description: str
    model: Any
    tokenizer: Any

    @property
    def token_limit(self) -> int | None:
        """The most tokens that it reads of a text, unless a request asks otherwise."""
        return getattr(self.model.config.get_text_config(), "max_position_embeddings", None)

    @abstractmethod
    def run(self, requests: Sequence[TaskRequest]) -> list[Any]:
        """For each request the result that it would get alone, or its exception: InvalidRequest if it is at fault."""

    def stream(self, request: TaskRequest) -> Iterator[list[str]] | TypedStream | None:
        """Each step's new text for each input, or None if the request is not streamed.

        Raises InvalidRequest before returning. Closing the iterator stops the generation.
        """
        return None


class BatchingTask(Task, Generic[Work]):
    """Checks each request by itself, then computes the good ones together."""

    @abstractmethod
    def prepare(self, document: Any) -> Work:
        """Raises InvalidRequest."""

    @abstractmethod
    def compute(self, works: list[Work]) -> list[Any]:
        """One result for each. It may be called again with a work that was part of a failed call."""

    def count_tokens(self, work: Work) -> int | None:
        return None

    def run(self, requests: Sequence[TaskRequest]) -> list[Any]:
        results: dict[int, Any] = {}
        works: dict[int, Work] = {}
        for index, request in enumerate(requests):
            try:
                works[index] = self.prepare(request.document)
                request.prompt_tokens = self.count_tokens(works[index])
            except Exception as error:
                results[index] = error
        if works:
            results.update(zip(works, self._compute_or_split(list(works.values())), strict=True))
        return [results[index] for index in range(len(requests))]

    def _compute_or_split(self, works: list[Work]) -> list[Any]:
        try:
            return self.compute(works)
        except Exception as error:
            if len(works) == 1:
                return [error]
        # Outside the `except`, so that the failed batch's tensors are freed first: it may have run out of memory.
        return [result for work in works for result in self._compute_or_split([work])]
