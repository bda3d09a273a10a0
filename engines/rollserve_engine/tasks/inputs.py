"""Reads a task's request, and bounds what it may ask."""

import base64
import re
from collections.abc import Collection
from functools import partial
from typing import Any

from ..generation.truncation import characters_holding
from ..schemas.constraints import read_constraint
from ..schemas.fields import Fields, checked_text, show
from ..schemas.request import MAX_CHARACTERS, InvalidRequest

MAX_ENTRIES = 2048  # of `inputs`, unless a task allows fewer
MAX_TEXT = 1_000_000  # characters; tokenizing more takes seconds and gigabytes
SHORTEN = "shorten it, or set `truncation` to true"
DATA_URL = re.compile(r"\Adata:[^,]{0,100};base64,")
MAX_WORD = 1000  # characters of a label or the like
# `batch_size` cannot change a result here, nor can `padding` where a task lets it pass.
# LiteLLM leaves its own setting in every request.
NO_EFFECT = ("padding", "batch_size", "stream", "sagemaker_base_url")


def describe(value: object) -> str:
    """Unlike a JSON body, a decoded one may hold bytes, arrays and images."""
    plain = value is None or isinstance(value, str | int | float | list | dict)
    return show(value) if plain else f"a value of type {type(value).__name__}"


def open_body(document: Any, task: str, limit: int = MAX_ENTRIES) -> tuple[list[Any], Fields]:
    """The inputs, always as a list, and the parameters."""
    if not isinstance(document, dict):
        raise InvalidRequest(f'the body must be a JSON object such as {{"inputs": ...}}, not {describe(document)}')
    inputs = document.get("inputs")
    if inputs is None:
        raise InvalidRequest(f"the body has no `inputs`, which this model's task, {task}, needs", "inputs")
    entries = inputs if isinstance(inputs, list) else [inputs]
    check_count("inputs", len(entries), limit)
    body = Fields("the body", document)
    body.refuse("adapters")
    parameters = body.nested("parameters")
    if constraint := read_constraint(parameters, body):
        raise InvalidRequest(f"`{constraint.source}` needs a rolling batch, and this model serves {task} in plain mode")
    return entries, parameters


def reject_unread(parameters: Fields, task: str) -> None:
    """Call it after reading every parameter that the task knows."""
    parameters.find(*NO_EFFECT)
    if unknown := parameters.unread():
        raise InvalidRequest(f"{show(unknown[0])} is not a parameter of {task}", unknown[0][:60])


def check_count(name: str, count: int, limit: int) -> None:
    if count == 0:
        raise InvalidRequest(f"`{name}` is an empty list", name)
    if count > limit:
        raise InvalidRequest(f"`{name}` has {count} entries; the limit is {limit}", name)


def check_characters(count: int) -> None:
    if count > MAX_CHARACTERS:
        raise InvalidRequest(f"the request gives the model {count} characters to read; the limit is {MAX_CHARACTERS}")


def check_length(name: str, count: int, limit: int, remedy: str = SHORTEN, bound: str = "") -> None:
    """Of an input, in tokens. `bound` puts the limit in other words."""
    if count == 0:
        raise InvalidRequest(f"`{name}` has no tokens", name)
    if count > limit:
        bound = bound or f"the model reads at most {limit}"
        raise InvalidRequest(f"`{name}` has {count} tokens, but {bound}; {remedy}", name)


def clip_text(name: str, text: str, tokenizer: Any, limit: int, side: str | None, bound: str = "") -> str:
    """Spares the tokenizer most of a text that is far past the limit. With no `side` to truncate, it is refused."""
    size = characters_holding(limit, text, partial(tokenizer.encode, verbose=False), from_end=side == "left")
    if size is None:
        return text
    if side is None:
        bound = bound or f"the model reads at most {limit}"
        raise InvalidRequest(f"`{name}` has more than {limit} tokens, but {bound}; {SHORTEN}", name)
    return text[-size:] if side == "left" else text[:size]


def check_token_ids(name: str, ids: list[int], size: int) -> None:
    if outside := [id for id in ids if not 0 <= id < size]:
        message = f"`{name}` holds the token id {show(outside[0])}, but the model's ids run from 0 to {size - 1}"
        raise InvalidRequest(message, name.partition("[")[0])


def by_name(entries: list[Any]) -> dict[str, Any]:
    """Each input, under the name that an error calls it by."""
    return {f"inputs[{index}]" if len(entries) > 1 else "inputs": entry for index, entry in enumerate(entries)}


def read_text(name: str, value: object, limit: int = MAX_TEXT) -> str:
    if not isinstance(value, str):
        raise InvalidRequest(f"`{name}` must be a string, not {describe(value)}", name)
    if len(value) > limit:
        raise InvalidRequest(f"`{name}` has {len(value)} characters; the limit is {limit}", name)
    return value and checked_text(name, value)


def read_texts(entries: list[Any]) -> dict[str, str]:
    texts = {name: read_text(name, entry) for name, entry in by_name(entries).items()}
    check_characters(sum(map(len, texts.values())))
    return texts


def read_file(name: str, entry: object, kind: str) -> bytes:
    if isinstance(entry, bytes | bytearray):
        return bytes(entry)
    if not isinstance(entry, str):
        raise InvalidRequest(f"`{name}` must be {kind} in base64, not {describe(entry)}", name)
    try:
        return base64.b64decode("".join(DATA_URL.sub("", entry).split()), validate=True)
    except ValueError:
        raise InvalidRequest(f"`{name}` must be {kind} in base64; a URL or a path is never opened", name) from None


def read_words(name: str, value: object, limit: int) -> list[str]:
    """Labels or the like: a list of short strings, or one."""
    entries = value if isinstance(value, list) else [value]
    check_count(name, len(entries), limit)
    return [read_text(name, entry, MAX_WORD) for entry in entries]


def read_choice(fields: Fields, name: str, choices: Collection[str]) -> str | None:
    value = fields.text(name)
    if value is not None and value.lower() not in choices:
        raise InvalidRequest(f"`{name}` must be one of {', '.join(choices)}, not {show(value)}", name)
    return value and value.lower()


def require_special_tokens(fields: Fields, task: str) -> None:
    """For a task that cannot do without them. Unlike other flags, this one asks for something by being false."""
    if fields.flag("add_special_tokens") is False:
        raise InvalidRequest(f"`add_special_tokens` cannot be false for {task}", "add_special_tokens")


def truncate_ids(ids: list[int], limit: int, side: str, special_ids: Collection[int]) -> list[int]:
    """Drops ids on one side, but not a special token at that end, such as BOS or [SEP]."""
    if len(ids) <= limit:
        return ids
    if side == "left":
        return truncate_ids(ids[::-1], limit, "right", special_ids)[::-1]
    return [*ids[: limit - 1], ids[-1]] if limit > 1 and ids[-1] in special_ids else ids[:limit]


def read_truncation(fields: Fields, default: bool) -> bool:
    if fields.find("truncation")[1] in ("longest_first", "only_first"):
        return True
    asked = fields.flag("truncation")
    return default if asked is None else asked
