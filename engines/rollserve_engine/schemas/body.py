"""Decodes a request's body, in the same way for the front end and for the built-in handler."""

import io
import json
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, BinaryIO

from .request import InvalidRequest

LATIN_1_CHARSET = re.compile(r'charset=[" ]*(iso-8859-1|latin1|windows-1252)\b', re.IGNORECASE)
REQUEST_KEY = re.compile(r'"(inputs|messages|prompt|parameters)"\s*:')
PROMPT_FIELDS = ("inputs", "messages", "prompt")  # the first that a body has decides its schema
SEARCH_BYTES = 1 << 16  # at each end of a body


class InvalidEncoding(InvalidRequest, ValueError):
    pass


def media_type(content_type: str | None) -> str:
    return (content_type or "").partition(";")[0].strip().lower()


def decode_text(data: bytes, content_type: str | None = None) -> str:
    encoding: str = json.detect_encoding(data)
    if encoding == "utf-8" and LATIN_1_CHARSET.search(content_type or ""):
        encoding = "cp1252"  # as browsers read Latin-1
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        problem = f"the body is not valid {encoding.upper()}, at byte {error.start}"
        raise InvalidEncoding(f"{problem}; send it as UTF-8") from None


def _preview(data: bytes) -> str:
    return data.decode(json.detect_encoding(data), "replace")


def starts_with(data: bytes, *prefixes: str) -> bool:
    return _preview(data[:256]).lstrip().startswith(prefixes)


def is_plain_text(data: bytes, content_type: str | None) -> bool:
    """A browser's `fetch` labels JSON as text/plain. But a prompt may begin with a brace too, so the keys decide."""
    return media_type(content_type) == "text/plain" and not (
        starts_with(data, "{") and REQUEST_KEY.search(_preview(data[:SEARCH_BYTES] + data[-SEARCH_BYTES:]))
    )


def decode_body(data: bytes, content_type: str | None, form: Mapping[str, bytes], loads: Callable[[str], Any]) -> Any:
    """The JSON document that a body stands for. A form with `inputs`, and plain text, give `{"inputs": ...}`."""
    if "inputs" not in form:
        text = decode_text(data, content_type)
        return {"inputs": text} if is_plain_text(data, content_type) else loads(text)
    document = {name: decode_text(value) for name, value in form.items()}
    if "parameters" in document:
        document["parameters"] = loads(document["parameters"])
    if document.get("stream", "").strip() in ("true", "false", "null"):
        document["stream"] = loads(document["stream"])
    return document


def read_lines(file: BinaryIO, newline: str | None = None) -> Iterator[bytes]:
    """The non-blank lines, as UTF-8; closes the file. An invalid UTF-8 byte is kept, and fails only its own line."""
    encoding = json.detect_encoding(file.read(4))
    errors = "surrogateescape" if encoding.startswith("utf-8") else "replace"
    file.seek(0)
    with io.TextIOWrapper(file, encoding, errors, newline) as lines:
        yield from (line.encode(errors=errors) for line in lines if not line.isspace())
