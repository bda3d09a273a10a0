"""Cuts a long text into overlapping windows. A tokenizer can too, but it makes them all at once, however many."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ...generation.backend import LoadError


@dataclass(frozen=True)
class Window:
    fields: dict[str, list[Any]]  # as the tokenizer names them
    text_span: range  # where the tokens of the long text are in this window
    shift: int  # add it to such a position to get that in the whole encoding


def require_offsets(tokenizer: Any, task: str) -> None:
    if not tokenizer.is_fast:
        raise LoadError(f"{task} needs a tokenizer that reports offsets; add a tokenizer.json to the model")


def span_of(encoding: Any, sequence: int) -> range:
    """The positions of the first or second text's tokens."""
    positions = [position for position, owner in enumerate(encoding.sequence_ids()) if owner == sequence]
    return range(positions[0], positions[-1] + 1) if positions else range(0)


def windows(encoding: Any, sequence: int, length: int, overlap: int) -> Iterator[Window]:
    """Each has a part of one text, and all that is around it: special tokens, and the other text of a pair."""
    span = span_of(encoding, sequence)
    room = length - (len(encoding["input_ids"]) - len(span))
    for start in range(span.start, max(span.stop, 1), max(room - overlap, 1)):
        stop = min(start + room, span.stop)
        fields = {
            name: [*values[: span.start], *values[start:stop], *values[span.stop :]]
            for name, values in encoding.items()
        }
        yield Window(fields, range(span.start, span.start + stop - start), start - span.start)
        if stop == span.stop:
            return
