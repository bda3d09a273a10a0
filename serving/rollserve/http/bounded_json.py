"""Parses JSON within stated limits, and never for long on the event loop."""

import asyncio
import json
import re
from collections.abc import Callable, Iterator
from typing import NoReturn, TypeVar

from rollserve_engine.schemas.body import decode_text

from ..errors import InvalidInput

MAX_JSON_DEPTH = 64
MAX_JSON_VALUES = 500_000
MAX_DIGITS = 64
MAX_ESCAPES = 13_000_000  # two for each character that a request's prompts may have, and some to spare
INLINE_BYTES = 1 << 16
BRACKET = re.compile(r"[][{}]")

T = TypeVar("T")

_large_parses = asyncio.Semaphore(1)


def _outside_strings(text: str) -> Iterator[str]:
    """The text without its strings' contents, a piece at a time."""
    in_string, carried = False, ""
    for start in range(0, len(text), INLINE_BYTES):
        piece = (carried + text[start : start + INLINE_BYTES]).replace("\\\\", "").replace('\\"', "")
        carried = "\\" if piece.endswith("\\") else ""
        parts = piece.split('"')
        yield "".join(parts[in_string::2])
        in_string ^= len(parts) % 2 == 0


def _check_structure(text: str) -> None:
    """Python's parser holds the interpreter lock throughout, so what it may be given is bounded beforehand."""
    escapes = sum(text.count("\\", start, start + INLINE_BYTES) for start in range(0, len(text), INLINE_BYTES))
    if escapes > MAX_ESCAPES:
        raise InvalidInput(f"the body holds more than {MAX_ESCAPES} backslashes, which is the limit")
    values = depth = 0
    for piece in _outside_strings(text):
        brackets = BRACKET.findall(piece)
        values += piece.count(",") + len(brackets) // 2
        if values > MAX_JSON_VALUES:
            raise InvalidInput(f"the body holds more than {MAX_JSON_VALUES} JSON values, which is the limit")
        for bracket in brackets:
            depth += 1 if bracket in "[{" else -1
            if depth > MAX_JSON_DEPTH:
                raise InvalidInput(f"the body's JSON is nested more than {MAX_JSON_DEPTH} deep, which is the limit")


def _integer(digits: str) -> int:
    if len(digits) > MAX_DIGITS:
        raise InvalidInput(f"the body holds a number of more than {MAX_DIGITS} digits, which is the limit")
    return int(digits)


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a JSON value")


def bounded_loads(text: str) -> object:
    if not text or text.isspace():
        raise InvalidInput("the body is empty; send a JSON object")
    _check_structure(text)
    try:
        # Not strict: a prompt pasted into a shell command brings its line ends and tabs along.
        return json.loads(text, parse_int=_integer, parse_constant=_refuse_constant, strict=False)
    except ValueError as error:
        raise InvalidInput(f"the body is not valid JSON: {error}") from None


async def run_parser(size: int, parse: Callable[[], T]) -> T:
    """Inline for a small body. Large ones go to a thread, one at a time."""
    if size <= INLINE_BYTES:
        return parse()
    async with _large_parses:
        return await asyncio.to_thread(parse)


async def parse_json(data: bytes, content_type: str | None = None) -> object:
    return await run_parser(len(data), lambda: bounded_loads(decode_text(data, content_type)))
