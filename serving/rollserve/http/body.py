"""Reads a request's body within its limits, and the form in it if there is one."""

import asyncio
import gzip
import re
import zlib
from dataclasses import dataclass, field
from io import BytesIO
from typing import Self, cast
from urllib.parse import unquote_to_bytes

from python_multipart.multipart import Field, File, FormParser, parse_options_header
from starlette.requests import Request

from rollserve_engine.schemas.body import decode_text, media_type, starts_with

from ..errors import InvalidInput, TooLarge, UnsupportedEncoding
from .bounded_json import INLINE_BYTES, parse_json

MAX_FORM_FIELDS = 64
MAX_URLENCODED_BYTES = 1 << 20  # Unquoting is slow.
JSON, URLENCODED, MULTIPART = "application/json", "application/x-www-form-urlencoded", "multipart/form-data"
FORM_START = re.compile(rb"[\w.%+~*\[\]-]{1,256}=")

Form = list[tuple[str, bytes]]


@dataclass
class Body:
    data: bytes
    content_type: str = JSON
    form: Form = field(default_factory=list)
    _document: object = None

    @classmethod
    async def read(cls, request: Request, limit: int) -> Self:
        body = cls(await read_bytes(request, limit), request.headers.get("content-type", ""))
        if body.media_type in (URLENCODED, MULTIPART) and starts_with(body.data, "{", "["):  # as `curl -d` sends JSON
            body.content_type = JSON
        elif body.media_type == MULTIPART:
            body.form = await _multipart(body.content_type, body.data)
        elif body.media_type == URLENCODED and FORM_START.match(body.data):
            body.form = _urlencoded(body.data)
        return body

    @property
    def media_type(self) -> str:
        return media_type(self.content_type)

    @property
    def is_parsed(self) -> bool:
        return self._document is not None

    def form_value(self, name: str) -> str | None:
        return next((decode_text(value) for key, value in self.form if key == name), None)

    async def document(self) -> object:
        if self._document is None:
            self._document = await self._parse()
        return self._document

    async def _parse(self) -> object:
        return await parse_json(self.data, self.content_type)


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
    data, encoding = b"".join(parts), request.headers.get("content-encoding", "").strip().lower()
    # Some clients mistake the header for the character set.
    if not data or encoding in ("", "identity", "utf-8", "utf8"):
        return data
    if encoding not in ("gzip", "x-gzip", "deflate"):
        raise UnsupportedEncoding(
            f"the Content-Encoding {encoding[:40]!r} is not supported; send gzip, deflate or none"
        )
    return await asyncio.to_thread(_decompress, data, encoding, limit)


def _decompress(data: bytes, encoding: str, limit: int) -> bytes:
    try:
        if encoding == "deflate":
            inflater = zlib.decompressobj()
            plain = inflater.decompress(data, limit + 1)
            if not inflater.eof and len(plain) <= limit:
                raise EOFError("it ends too early")
        else:
            plain = gzip.GzipFile(fileobj=BytesIO(data)).read(limit + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise InvalidInput(f"the body is not valid {encoding}, as its Content-Encoding says: {error}") from None
    if len(plain) > limit:
        raise TooLarge(f"decompressed, the body has more than {limit} bytes, which is the limit (max_request_size)")
    return plain


async def _multipart(content_type: str, data: bytes) -> Form:
    """Not Starlette's parser, which makes text of every field that has no file name."""
    form: Form = []

    def add(part: Field | File) -> None:
        if len(form) >= MAX_FORM_FIELDS:
            raise TooLarge(f"a form may have {MAX_FORM_FIELDS} fields")
        value = part.value if isinstance(part, Field) else cast(BytesIO, part.file_object).getvalue()
        form.append((decode_text(part.field_name or b""), value or b""))

    try:
        boundary = parse_options_header(content_type)[1].get(b"boundary")
        # It is in memory already, and the disk may be read-only.
        parser = FormParser(MULTIPART, add, add, boundary=boundary, config={"MAX_MEMORY_FILE_SIZE": len(data) + 1})
        for start in range(0, len(data), INLINE_BYTES):
            parser.write(data[start : start + INLINE_BYTES])
            await asyncio.sleep(0)
        parser.finalize()
    except ValueError as error:
        raise InvalidInput(f"the body is not a valid multipart form: {error}") from None
    return form


def _urlencoded(data: bytes) -> Form:
    if len(data) > MAX_URLENCODED_BYTES or data.count(b"&") >= MAX_FORM_FIELDS:
        raise TooLarge(
            f"a URL-encoded form may have {MAX_URLENCODED_BYTES} bytes and {MAX_FORM_FIELDS} fields; "
            "send JSON, or name the body's real content type"
        )
    pairs = (pair.partition(b"=") for pair in data.replace(b"+", b" ").split(b"&") if pair)
    return [(decode_text(unquote_to_bytes(name)), unquote_to_bytes(value)) for name, _, value in pairs]
