"""Limits on a connection that uvicorn does not have: slow senders, endless headers, and clients that stop reading."""

import asyncio
import json
from http import HTTPStatus
from typing import ClassVar

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from ..config.server_settings import ServerSettings
from ..workers.deadline import Deadline

MAX_HEADER_BYTES = 1 << 16
WRITE_CHECKS = 4  # in one response_write_timeout


class GuardedConnection(HttpToolsProtocol):
    settings: ClassVar[ServerSettings]

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._header_bytes: int | None = 0  # None while a body is being read
        self._unsent = self._stalled_checks = 0
        self._reading = Deadline(self.settings.request_read_timeout, self._on_slow_request)
        self._writing = Deadline(self.settings.response_write_timeout / WRITE_CHECKS, self._check_writes)
        self._reading.restart()
        self._writing.restart()

    def connection_lost(self, exc: Exception | None) -> None:
        self._reading.stop()
        self._writing.stop()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self._header_bytes is not None:
            self._header_bytes += len(data)
            self._reading.start_unless_running()
        super().data_received(data)
        if self._header_bytes is not None and self._header_bytes > MAX_HEADER_BYTES:
            self._refuse(
                HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE,
                f"the request's headers pass the limit of {MAX_HEADER_BYTES} bytes",
            )

    def on_message_begin(self) -> None:
        self._reading.start_unless_running()
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._header_bytes = None
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        self._header_bytes = 0
        self._reading.stop()
        super().on_message_complete()

    def resume_writing(self) -> None:
        self._stalled_checks = 0
        super().resume_writing()

    def _on_slow_request(self) -> None:
        limit = self.settings.request_read_timeout
        self._refuse(
            HTTPStatus.REQUEST_TIMEOUT, f"the request did not arrive within {limit:g} s (request_read_timeout)"
        )

    def _refuse(self, status: HTTPStatus, message: str) -> None:
        in_body = self._header_bytes is None
        replying = self.cycle and self.cycle.response_started and (in_body or not self.cycle.response_complete)
        if not replying and not self.transport.is_closing():
            body = json.dumps({"code": status, "type": "BadRequestException", "message": message}, indent=2) + "\n"
            head = f"HTTP/1.1 {status.value} {status.phrase}\r\ncontent-type: application/json"
            self.transport.write(f"{head}\r\ncontent-length: {len(body)}\r\nconnection: close\r\n\r\n{body}".encode())
        self.transport.close()

    def _check_writes(self) -> None:
        """Closing would wait for ever to flush, so a client that takes nothing is cut off."""
        before, self._unsent = self._unsent, self.transport.get_write_buffer_size()
        self._stalled_checks = self._stalled_checks + 1 if 0 < before <= self._unsent else 0
        if self._stalled_checks >= WRITE_CHECKS:
            self.transport.abort()
        else:
            self._writing.restart()
