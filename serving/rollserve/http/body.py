"""Reads a request's body within its limits, and finds the JSON or the form in it whatever the content type says."""

import asyncio
import re
from collections.abc import AsyncGenerator
from dataclasses import dataclass, field
from urllib.parse import unquote_to_bytes

from starlette.datastructures import Headers, UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import Request

from ..errors import InvalidInput, TooLarge
from .bounded_json import INLINE_BYTES, decode_text, parse_json

__all__ = ["Body", "parse_json", "read_body", "read_bytes"]

MAX_FORM_FIELDS = 64
MAX_URLENCODED_BYTES = 1 << 20  # Unquoting is slow.
JSON, URLENCODED, MULTIPART = "application/json", "application/x-www-form-urlencoded", "multipart/form-data"
FORM_START = re.compile(rb"[\w.%+~*\[\]-]{1,256}=")
REQUEST_KEY = re.compile(rb'"(inputs|messages|prompt|parameters)"\s*:')

Form = list[tuple[str, bytes]]


@dataclass
class Body:
    data: bytes
    content_type: str = JSON
    form: Form = field(default_factory=list)
    _document: object = None

    @property
    def media_type(self) -> str:
        return self.content_type.partition(";")[0].strip().lower()

    def form_value(self, name: str) -> str | None:
        return next((decode_text(value, None) for key, value in self.form if key == name), None)

    async def document(self) -> object:
        if self._document is None:
            self._document = await self._parse()
        return self._document

    async def _parse(self) -> object:
        charset = self.content_type.lower().partition("charset=")[2].strip('" ')
        # A browser's `fetch` calls its JSON plain text; but a prompt may begin with a brace too.
        if self.media_type == "text/plain" and not _is_request(self.data):
            return {"inputs": decode_text(self.data, charset)}
        form = {name: value for name, value in self.form if name not in ("model_name", "model_version")}
        if "inputs" in form:
            document: dict[str, object] = {name: decode_text(value, None) for name, value in form.items()}
            if "parameters" in form:
                document["parameters"] = await parse_json(form["parameters"])
            return document
        if form and (self.media_type == MULTIPART or "data" in form):
            return await parse_json(form.get("data") or next(iter(form.values())), charset)
        return await parse_json(self.data, charset)


def _opens(data: bytes, *marks: bytes) -> bool:
    return data[:256].lstrip(b" \t\r\n\0\xef\xbb\xbf\xff\xfe").startswith(marks)


def _is_request(data: bytes) -> bool:
    ends = data[:INLINE_BYTES] + data[-INLINE_BYTES:]
    return _opens(data, b"{") and bool(REQUEST_KEY.search(ends.replace(b"\0", b"")))  # It may be UTF-16.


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


async def _multipart(headers: Headers, data: bytes) -> Form:
    async def replay() -> AsyncGenerator[bytes]:
        for start in range(0, len(data), INLINE_BYTES):
            yield data[start : start + INLINE_BYTES]
            await asyncio.sleep(0)

    parser = MultiPartParser(
        headers, replay(), max_files=MAX_FORM_FIELDS, max_fields=MAX_FORM_FIELDS, max_part_size=len(data)
    )
    parser.spool_max_size = len(data) + 1  # It is in memory already, and the disk may be read-only.
    try:
        form = await parser.parse()
    except (MultiPartException, ValueError) as error:
        raise InvalidInput(f"the body is not a valid multipart form: {error}") from None
    try:
        return [
            (name, await value.read() if isinstance(value, UploadFile) else value.encode())
            for name, value in form.multi_items()
        ]
    finally:
        await form.close()


def _urlencoded(data: bytes) -> Form:
    if len(data) > MAX_URLENCODED_BYTES or data.count(b"&") >= MAX_FORM_FIELDS:
        raise TooLarge(
            f"a URL-encoded form may have {MAX_URLENCODED_BYTES} bytes and {MAX_FORM_FIELDS} fields; "
            "send JSON, or name the body's real content type"
        )
    pairs = (pair.partition(b"=") for pair in data.replace(b"+", b" ").split(b"&") if pair)
    return [(decode_text(unquote_to_bytes(name), None), unquote_to_bytes(value)) for name, _, value in pairs]


async def read_body(request: Request, limit: int) -> Body:
    body = Body(await read_bytes(request, limit), request.headers.get("content-type", ""))
    if body.media_type in (URLENCODED, MULTIPART) and _opens(body.data, b"{", b"["):  # as `curl -d` sends it
        body.content_type = JSON
    elif body.media_type == MULTIPART:
        body.form = await _multipart(request.headers, body.data)
    elif body.media_type == URLENCODED and FORM_START.match(body.data):
        body.form = _urlencoded(body.data)
    return body
