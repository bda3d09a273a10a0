"""The front end's end of one process's socket."""

import asyncio
import socket
from collections.abc import Callable
from typing import cast

from rollserve_engine.protocol.base import Message
from rollserve_engine.protocol.frames import FrameReader, ProtocolError, encode


class Link(asyncio.Protocol):
    def __init__(
        self, connection: socket.socket, received: Callable[[Message], None], broken: Callable[[str | None], None]
    ) -> None:
        """`broken` is told what was wrong with a frame, or nothing if the socket just closed."""
        self._received, self._broken = received, broken
        self._reader = FrameReader()
        self._transport: asyncio.Transport | None = None
        self._early: list[Message] = []
        self._closed = False
        loop = asyncio.get_running_loop()
        self._connecting = loop.create_task(loop.connect_accepted_socket(lambda: self, connection))

    def send(self, message: Message) -> None:
        if self._transport is None:
            self._early.append(message)
        elif not self._transport.is_closing():
            self._transport.write(encode([message]))

    def close(self) -> None:
        self._closed = True
        if self._transport:
            self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        if self._closed:
            self.close()
        while self._early:
            self.send(self._early.pop(0))

    def connection_lost(self, error: Exception | None) -> None:
        self._broken(None)

    def data_received(self, data: bytes) -> None:
        try:
            for message in self._reader.feed(data):
                self._received(message)
        except ProtocolError as error:
            self._broken(str(error))
