"""A status with a reason phrase of our own, which ASGI has no place for. Some clients show nothing else of an error."""

import re
from typing import Self

from uvicorn.protocols.http import httptools_impl

MAX_REASON_LENGTH = 300


class StatusWithReason(int):
    line: bytes

    def __new__(cls, status: int, reason: str) -> Self:
        instance = super().__new__(cls, status)
        instance.line = f"HTTP/1.1 {status} {re.sub(r'[^ -~]', '?', reason[:MAX_REASON_LENGTH])}\r\n".encode()
        return instance


class _StatusLines(dict[int, bytes]):
    def __getitem__(self, status: int) -> bytes:
        return status.line if isinstance(status, StatusWithReason) else super().__getitem__(status)


httptools_impl.STATUS_LINE = _StatusLines(httptools_impl.STATUS_LINE)
