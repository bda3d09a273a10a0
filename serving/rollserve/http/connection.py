"""What uvicorn's connections lack: limits on their number, slow clients and long headers, and custom reason phrases."""

import asyncio
import json
import logging
import re
import resource
import time
from http import HTTPStatus
from typing import Any, ClassVar, Self

import httptools
from uvicorn.protocols.http import httptools_impl
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from ..config.settings.server import ServerSettings
from ..errors import BadRequest, Unavailable
from ..timers import Deadline

log = logging.getLogger("rollserve.http")

MAX_HEADER_BYTES = 1 << 16
MAX_PIPELINED = 16
MAX_REASON_LENGTH = 300
WRITE_CHECKS = 4  # in one response_write_timeout
MAX_RESERVED_FILES = 1024
WARNING_INTERVAL = 10  # seconds


class ConnectionLimit:
    """Keeps a quarter of the process's file descriptors for starting workers and reading files."""

    def __init__(self) -> None:
        self.connections: dict[GuardedConnection, None] = {}  # oldest first
        self._warned_at = -WARNING_INTERVAL - 1.0

    def admit(self, connection: "GuardedConnection") -> str | None:
        """Why it must be turned away, if so. An idle kept-alive connection is closed to make room."""
        files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        limit, problem = files - min(files // 4, MAX_RESERVED_FILES), None
        if files != resource.RLIM_INFINITY and len(self.connections) >= limit:
            problem = f"the server has {limit} open connections, all that its limit of {files} open files allows"
            if time.monotonic() - self._warned_at > WARNING_INTERVAL:
                self._warned_at = time.monotonic()
                log.warning("Closing idle connections, or refusing new ones: %s; raise `ulimit -n`", problem)
            if not (idle := next((other for other in self.connections if other.timeout_keep_alive_task), None)):
                return problem
            del self.connections[idle]
            idle.timeout_keep_alive_handler()
        self.connections[connection] = None
        return None


class GuardedConnection(HttpToolsProtocol):
    settings: ClassVar[ServerSettings]
    limit: ClassVar[ConnectionLimit] = ConnectionLimit()  # one for all listeners, as the descriptors are

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._header_bytes: int | None = 0  # None while a body is being read
        self._active_cycle: RequestResponseCycle | None = None  # `cycle` may be a later, pipelined one
        self._unsent = self._stalled_checks = 0
        self._reading = Deadline(self.settings.request_read_timeout, self._on_slow_request)
        self._writing = Deadline(self.settings.response_write_timeout / WRITE_CHECKS, self._check_writes)
        self._reading.restart()
        self._writing.restart()
        if problem := self.limit.admit(self):
            self._reject(HTTPStatus.SERVICE_UNAVAILABLE, problem)

    def connection_lost(self, exc: Exception | None) -> None:
        self.limit.connections.pop(self, None)
        self._reading.stop()
        self._writing.stop()
        if self._active_cycle and not self._active_cycle.response_complete:
            self._active_cycle.disconnected = True
            self._active_cycle.message_event.set()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        if self._header_bytes is not None:
            self._header_bytes += len(data)
            self._reading.start_unless_running()
        try:
            while data:
                data = self._parse(data)
        except httptools.HttpParserError as error:
            self._reject(HTTPStatus.BAD_REQUEST, f"this is not a valid HTTP/1.1 request: {error}")
        if self._header_bytes is not None and self._header_bytes > MAX_HEADER_BYTES:
            self._reject_headers()

    def _parse(self, data: bytes) -> bytes:
        """Returns what must be parsed again: Java's client asks for an upgrade, and httptools then skips the body."""
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            kept = [b"%s: %s" % header for header in self.headers if header[0] != b"upgrade"]
            if len(kept) == len(self.headers):
                raise httptools.HttpParserError("this server is not a proxy") from None
            start = b"%s %s HTTP/1.1" % (self.parser.get_method(), self.url)
            self.parser = httptools.HttpRequestParser(self)
            return b"\r\n".join([start, *kept, b"", data[upgrade.args[0] :]])
        return b""

    def on_message_begin(self) -> None:
        self._reading.start_unless_running()
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        if len(self.url) + sum(len(name) + len(value) for name, value in self.headers) > MAX_HEADER_BYTES:
            self._reject_headers()
            raise httptools.HttpParserError
        if self.parser.should_upgrade():
            return
        self._header_bytes = None
        super().on_headers_complete()
        if 0 < len(self.pipeline) < MAX_PIPELINED:  # Only by reading do we learn that the client has left.
            self.flow.resume_reading()

    def on_message_complete(self) -> None:
        if not self.parser.should_upgrade():
            self._header_bytes = 0
            self._reading.stop()
            super().on_message_complete()

    def _start_asgi_task(self, cycle: RequestResponseCycle, app: Any) -> None:
        self._active_cycle = cycle
        super()._start_asgi_task(cycle, app)

    def resume_writing(self) -> None:
        self._stalled_checks = 0
        super().resume_writing()

    def _reject_headers(self) -> None:
        message = f"the request's headers pass the limit of {MAX_HEADER_BYTES} bytes"
        self._reject(HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE, message)

    def _on_slow_request(self) -> None:
        earlier = self._active_cycle
        if earlier and not earlier.response_complete and (self._header_bytes is not None or self.pipeline):
            self._reading.restart()  # Stray bytes after a request must not cut its response short.
            return
        message = f"the request did not arrive within {self.settings.request_read_timeout:g} s (request_read_timeout)"
        self._reject(HTTPStatus.REQUEST_TIMEOUT, message)

    def _reject(self, status: HTTPStatus, message: str) -> None:
        in_body = self._header_bytes is None
        cycle = self._active_cycle
        replying = cycle and cycle.response_started and (in_body or not cycle.response_complete)
        if not replying and not self.transport.is_closing():
            kind = BadRequest.type if status < 500 else Unavailable.type
            body = json.dumps({"code": status, "type": kind, "message": message}, indent=2) + "\n"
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


class StatusWithReason(int):
    """ASGI has no place for a reason phrase, and some clients show nothing else of an error."""

    line: bytes

    def __new__(cls, status: int, reason: str) -> Self:
        instance = super().__new__(cls, status)
        instance.line = f"HTTP/1.1 {status} {re.sub(r'[^ -~]', '?', reason[:MAX_REASON_LENGTH])}\r\n".encode()
        return instance


class _StatusLines(dict[int, bytes]):
    def __getitem__(self, status: int) -> bytes:
        return status.line if isinstance(status, StatusWithReason) else super().__getitem__(status)


httptools_impl.STATUS_LINE = _StatusLines(httptools_impl.STATUS_LINE)
