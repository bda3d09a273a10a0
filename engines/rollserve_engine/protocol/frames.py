"""Framing: a version byte, a length, then a JSON list of messages."""

import json
import struct
from collections.abc import Iterator, Sequence
from typing import Any

from .messages import MESSAGE_TYPES, Message

VERSION = 1
HEADER = struct.Struct("!BI")
TYPE_KEY = " "  # no field, and no key of a settings file, is a single blank


class ProtocolError(Exception):
    pass


def _flatten(message: Message) -> dict[str, Any]:
    return {TYPE_KEY: type(message).__name__, **vars(message)}


def _revive(fields: dict[str, Any]) -> Any:
    name = fields.pop(TYPE_KEY, None)
    return fields if name is None else MESSAGE_TYPES[name](**fields)


_encoder = json.JSONEncoder(default=_flatten, separators=(",", ":"), check_circular=False)
_decoder = json.JSONDecoder(object_hook=_revive)


def encode(messages: Sequence[Message]) -> bytes:
    body = _encoder.encode(messages).encode("ascii")
    return HEADER.pack(VERSION, len(body)) + body


class FrameReader:
    """Takes bytes as they come, cut anywhere, and gives whole messages."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes) -> Iterator[Message]:
        self._buffer += data
        while len(self._buffer) >= HEADER.size:
            version, length = HEADER.unpack_from(self._buffer)
            if version != VERSION:
                raise ProtocolError(f"got a frame of version {version}; this side speaks version {VERSION}")
            end = HEADER.size + length
            if len(self._buffer) < end:
                return
            body = self._buffer[HEADER.size : end]
            del self._buffer[:end]
            try:
                messages = _decoder.decode(body.decode("ascii"))
            except (ValueError, KeyError, TypeError) as error:
                raise ProtocolError(f"got an unreadable frame: {error!r}") from error
            yield from messages
