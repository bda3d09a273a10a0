"""What every task offers to the built-in handler."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass
class TaskRequest:
    document: Any  # the decoded body: usually {"inputs": ..., "parameters": {...}}, but it may be anything


class Task(ABC):
    description: str
    model: Any
    tokenizer: Any

    @abstractmethod
    def run(self, requests: Sequence[TaskRequest]) -> list[Any]:
        """For each request the result that it would get alone, or its exception: InvalidRequest if it is at fault."""

    def stream(self, request: TaskRequest) -> Iterator[list[str]] | None:
        """Each step's new text for each input, or None if the request is not streamed.

        Raises InvalidRequest before returning. Closing the iterator stops the generation.
        """
        return None
