"""Reads a request's body within its limits, and finds the JSON in it whatever the content type says."""

import asyncio
import json
import re
from collections.abc import AsyncGenerator, Iterator
from typing import NamedTuple, NoReturn
from urllib.parse import parse_qsl

from starlette.datastructures import UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import Request

from ..errors import InvalidInput, TooLarge

MAX_JSON_DEPTH = 64
MAX_JSON_VALUES = 500_000
MAX_DIGITS = 64
MAX_FORM_FIELDS = 64
INLINE_BYTES = 1 << 16  # Larger bodies are parsed on a thread.
BRACKET = re.compile(r"[][{}]")

_large_parses = asyncio.Semaphore(1)


class Body(NamedTuple):
    document: object
    fields: dict[str, str]  # a form's other fields


async def read_bytes(request: Request, limit: int) -> bytes:
    declared = request.headers.get("content-length", "")
    parts, size = [], int(declared) if declared.isdigit() else 0
    if size <= limit:
        size = 0
        async for part in request.stream():
            parts.append(part)
            size += len(part)
            if size > limit:
                break
    if size > limit:
        raise TooLarge(f"the body has at least {size} bytes; the limit is {limit} (max_request_size)")
    return b"".join(parts)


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


def _decode(data: bytes, charset: str | None) -> str:
    encoding: str = json.detect_encoding(data)
    if encoding == "utf-8" and charset in ("iso-8859-1", "latin1", "windows-1252"):
        encoding = "cp1252"
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        raise InvalidInput(
            f"the body is not valid {encoding.upper()}, at byte {error.start}; send it as UTF-8"
        ) from None


def _parse(data: bytes, charset: str | None) -> object:
    text = _decode(data, charset)
    if not text or text.isspace():
        raise InvalidInput("the body is empty; send a JSON object")
    _check_structure(text)
    try:
        # Not strict: a prompt pasted into a shell command brings its line ends and tabs along.
        return json.loads(text, parse_int=_integer, parse_constant=_refuse_constant, strict=False)
    except ValueError as error:
        raise InvalidInput(f"the body is not valid JSON: {error}") from None


async def parse_json(data: bytes, charset: str | None = None) -> object:
    if len(data) <= INLINE_BYTES:
        return _parse(data, charset)
    async with _large_parses:
        return await asyncio.to_thread(_parse, data, charset)


async def _multipart(request: Request, data: bytes) -> dict[str, bytes]:
    async def replay() -> AsyncGenerator[bytes]:
        for start in range(0, len(data), INLINE_BYTES):
            yield data[start : start + INLINE_BYTES]
            await asyncio.sleep(0)

    parser = MultiPartParser(
        request.headers, replay(), max_files=MAX_FORM_FIELDS, max_fields=MAX_FORM_FIELDS, max_part_size=len(data)
    )
    parser.spool_max_size = len(data) + 1  # It is in memory already, and the disk may be read-only.
    try:
        form = await parser.parse()
    except (MultiPartException, ValueError) as error:
        raise InvalidInput(f"the body is not a valid multipart form: {error}") from None
    try:
        return {
            name: await value.read() if isinstance(value, UploadFile) else value.encode()
            for name, value in form.items()
        }
    finally:
        await form.close()


def _urlencoded(data: bytes) -> dict[str, bytes]:
    """A small body only: unquoting is slow, and `curl -d` gives this type to anything."""
    try:
        return {
            name: value.encode()
            for name, value in parse_qsl(data[: INLINE_BYTES * 16].decode(), max_num_fields=MAX_FORM_FIELDS)
        }
    except ValueError:
        return {}


async def read_body(request: Request, limit: int) -> Body:
    data = await read_bytes(request, limit)
    media_type, _, options = request.headers.get("content-type", "").lower().replace(" ", "").partition(";")
    charset = options.removeprefix("charset=").strip('"')
    looks_like_json = data[:256].lstrip(b" \t\r\n\0\xef\xbb\xbf\xff\xfe").startswith(b"{")
    form: dict[str, bytes] = {}
    if looks_like_json:
        pass
    elif media_type == "text/plain":
        return Body({"inputs": _decode(data, charset)}, {})
    elif media_type == "multipart/form-data":
        form = await _multipart(request, data)
    elif media_type == "application/x-www-form-urlencoded":
        form = _urlencoded(data)

    fields: dict[str, str] = {
        name: _decode(form.pop(name), None) for name in ("model_name", "model_version") if name in form
    }
    if "inputs" in form:
        document: dict[str, object] = {name: _decode(value, None) for name, value in form.items()}
        if "parameters" in form:
            document["parameters"] = await parse_json(form["parameters"])
        return Body(document, fields)
    if form and (media_type == "multipart/form-data" or "data" in form):
        data = form.get("data") or next(iter(form.values()))
    return Body(await parse_json(data, charset), fields)
