"""DJL's deferred results: `x-synchronous: false` gives a token at once, and the client polls with it."""

import asyncio
import logging
import uuid
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field

from starlette.responses import Response

from ...config.settings.server import ServerSettings
from ...errors import BadRequest, OutOfMemory, ServingError
from ...http.context import as_serving_error
from ...http.error_rates import ErrorRates
from ...http.responses import ModelResponse

log = logging.getLogger("rollserve.http")

TOKEN_LENGTH = 36
ENTRY_BYTES, CHUNK_BYTES = 1024, 48  # Python's own overhead


@dataclass(eq=False)
class DeferredResult:
    owner: str | None = None  # the name of its request's key
    status: int = 200
    headers: list[tuple[bytes, bytes]] = field(default_factory=list)
    chunks: list[bytes] = field(default_factory=list)
    size: int = 0
    error: Response | None = None
    task: asyncio.Task[None] | None = None  # until it has finished
    expiry: asyncio.TimerHandle | None = None


def _with_token(response: Response, token: str) -> Response:
    response.headers["x-next-token"] = token
    response.headers["x-amzn-sagemaker-custom-attributes"] = f"x-next-token={token}"
    return response


class DeferredResults:
    """When memory runs out the oldest finished results go first, and then the one that is growing fails."""

    def __init__(
        self, settings: ServerSettings, error_rates: ErrorRates, error_response: Callable[[ServingError], Response]
    ) -> None:
        self._settings, self._error_rates, self._error_response = settings, error_rates, error_response
        self._free_bytes = settings.deferred_result_memory_mb * 1_000_000
        self._results: dict[str, DeferredResult] = {}
        self._finished: OrderedDict[str, None] = OrderedDict()

    def start(self, response: ModelResponse) -> Response:
        token, result = str(uuid.uuid4()), DeferredResult(response.context.key_name)
        if not self._reserve(result, ENTRY_BYTES):
            response.cancel(self._full())
            raise self._full()
        self._results[token] = result
        result.task = asyncio.create_task(self._collect(token, result, response))
        return _with_token(Response(), token)

    def poll(self, token: str, max_items: str | None, key_name: str | None = None) -> Response:
        key, offset = token[:TOKEN_LENGTH], token[TOKEN_LENGTH:] or "0"
        result = self._results.get(key)
        if result is None or result.owner != key_name or not _is_count(offset):
            raise BadRequest(
                "x-starting-token is unknown or has expired (deferred_result_ttl, deferred_result_memory_mb)"
            )
        if max_items is not None and not (_is_count(max_items) and int(max_items)):
            raise BadRequest("x-max-items must be a whole number, 1 or more")
        if result.error:
            return result.error
        if not result.chunks:
            return _with_token(Response(status_code=202), token)
        first = min(int(offset), len(result.chunks))
        chunks = result.chunks[first : first + int(max_items) if max_items else None]
        response = Response(b"".join(chunks), result.status)
        response.raw_headers += result.headers
        more = result.task or first + len(chunks) < len(result.chunks)
        return _with_token(response, f"{key}{first + len(chunks)}") if more else response

    async def _collect(self, token: str, result: DeferredResult, response: ModelResponse) -> None:
        try:
            async for chunk in response.chunks():
                if not self._reserve(result, len(chunk) + CHUNK_BYTES):
                    response.cancel(self._full())
                    raise self._full()
                result.status, result.headers = response.status_code, response.raw_headers
                result.chunks.append(chunk)
        except Exception as raised:
            response.context.error = error = as_serving_error(raised, response.context.id)
            result.error = self._error_response(error)
            self._free_bytes += result.size - ENTRY_BYTES
            result.chunks, result.size = [], ENTRY_BYTES
        if failure := response.context.error:
            log.warning("The deferred request %s failed: %s", response.context.id, failure)
            self._error_rates.record(failure)
        result.task = None
        self._finished[token] = None
        result.expiry = asyncio.get_running_loop().call_later(self._settings.deferred_result_ttl, self._drop, token)

    def _reserve(self, result: DeferredResult, size: int) -> bool:
        while size > self._free_bytes and self._finished:
            self._drop(next(iter(self._finished)))
        if size > self._free_bytes:
            return False
        self._free_bytes -= size
        result.size += size
        return True

    def _drop(self, token: str) -> None:
        result = self._results.pop(token)
        del self._finished[token]
        self._free_bytes += result.size
        if result.expiry:
            result.expiry.cancel()

    def _full(self) -> OutOfMemory:
        size = self._settings.deferred_result_memory_mb
        return OutOfMemory(f"deferred results fill their {size} MB (deferred_result_memory_mb)")


def _is_count(text: str) -> bool:
    return text.isascii() and text.isdigit() and len(text) < 10
