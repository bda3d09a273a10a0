"""Framing: a version byte, a length, then a JSON list of messages. Bytes follow the JSON as they are, after a NUL.

A message is an object, except the commonest: a plain token is a list of its fields. A long prompt goes as UTF-8 bytes,
since escaping and unescaping megabytes would hold the interpreter lock on both sides.
"""

import json
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from . import config, control  # noqa: F401 - importing a message registers it
from .base import MESSAGE_TYPES, Message
from .generate import ChatPrompt, GeneratedToken, Tokenize

VERSION = 1
HEADER = struct.Struct("!BI")
TYPE_KEY = " "  # no field, no header, and no key of a settings file is a single blank
LONG_TEXT = 4096  # characters


class ProtocolError(Exception):
    pass


@dataclass
class _Text:
    data: bytes


def _attach_if_long(prompt: object) -> object:
    return _Text(prompt.encode()) if isinstance(prompt, str) and len(prompt) > LONG_TEXT else prompt


def encode(messages: Sequence[Message]) -> bytes:
    attached: list[bytes] = []

    def to_json(value: Message | bytes | _Text) -> dict[str, Any]:
        if isinstance(value, bytes):
            attached.append(value)
            return {TYPE_KEY: "bytes", "size": len(value)}
        if isinstance(value, _Text):
            return to_json(value.data) | {TYPE_KEY: "text"}
        fields = {TYPE_KEY: type(value).__name__, **vars(value)}
        if isinstance(value, Tokenize):
            fields["prompts"] = list(map(_attach_if_long, value.prompts))
        elif isinstance(value, ChatPrompt):
            fields["document"] = _attach_if_long(value.document)
        return fields

    items = [
        (one.id, one.token_id, one.text, one.logprob, one.special)
        if type(one) is GeneratedToken and not (one.finish_reason or one.scored or one.cached_tokens)
        else one
        for one in messages
    ]
    text = json.dumps(items, default=to_json, separators=(",", ":"), check_circular=False).encode("ascii")
    parts = [text, b"\0", *attached] if attached else [text]
    return b"".join([HEADER.pack(VERSION, sum(map(len, parts))), *parts])


class FrameReader:
    """Takes bytes as they come, cut anywhere, and gives whole messages."""

    def __init__(self) -> None:
        self._buffer = bytearray()
        self._decoder = json.JSONDecoder(object_hook=self._from_json)
        self._next_attached = 0

    def feed(self, data: bytes) -> Iterator[Message]:
        self._buffer += data
        while len(self._buffer) >= HEADER.size:
            version, length = HEADER.unpack_from(self._buffer)
            if version != VERSION:
                raise ProtocolError(f"got a frame of version {version}; this side speaks version {VERSION}")
            end = HEADER.size + length
            if len(self._buffer) < end:
                return
            separator = self._buffer.find(0, HEADER.size, end)
            self._next_attached = separator + 1
            try:
                text = self._buffer[HEADER.size : end if separator < 0 else separator].decode("ascii")
                messages = [
                    GeneratedToken(*item) if type(item) is list else item for item in self._decoder.decode(text)
                ]
            except (ValueError, KeyError, TypeError) as error:
                raise ProtocolError(f"got an unreadable frame: {error!r}") from error
            del self._buffer[:end]
            yield from messages

    def _from_json(self, fields: dict[str, Any]) -> Any:
        name = fields.pop(TYPE_KEY, None)
        if name is None:
            return fields
        if name not in ("bytes", "text"):
            return MESSAGE_TYPES[name](**fields)
        start, self._next_attached = self._next_attached, self._next_attached + fields["size"]
        with memoryview(self._buffer) as view:
            data = bytes(view[start : self._next_attached])
        return data.decode() if name == "text" else data
