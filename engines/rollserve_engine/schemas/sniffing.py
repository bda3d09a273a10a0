"""Tells what a body is, since clients label them carelessly."""

import json
import re

REQUEST_KEY = re.compile(rb'"(inputs|messages|prompt|parameters)"\s*:')
SEARCHED = 1 << 16


def opens_with(data: bytes | bytearray, *marks: bytes) -> bool:
    return data[:256].lstrip(b" \t\r\n\0\xef\xbb\xbf\xff\xfe").startswith(marks)


def is_request(data: bytes | bytearray) -> bool:
    """A browser's `fetch` calls its JSON plain text; but a prompt may begin with a brace too."""
    ends = data[:SEARCHED] + data[-SEARCHED:]
    return opens_with(data, b"{") and bool(REQUEST_KEY.search(ends.replace(b"\0", b"")))  # It may be UTF-16.


def encoding_of(data: bytes | bytearray, content_type: str | None) -> str:
    encoding: str = json.detect_encoding(data)
    charset = (content_type or "").lower().partition("charset=")[2].strip('" ')
    return "cp1252" if encoding == "utf-8" and charset in ("iso-8859-1", "latin1", "windows-1252") else encoding
