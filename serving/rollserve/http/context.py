"""The middleware around every request: its id, the common headers, error responses, metrics and the access log."""

import asyncio
import json
import logging
import re
import time
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from rollserve_engine.schemas.request import InvalidRequest, TooManyCharacters

from ..config.settings.server import ServerSettings
from ..errors import ClientLeft, ContextLengthExceeded, InvalidInput, ServingError, Unavailable
from ..metrics import Metrics
from ..routing.request import Request
from .accounts import Account
from .error_rates import ErrorRates

log = logging.getLogger("rollserve.http")
access_log = logging.getLogger("rollserve.access")

REQUEST_ID = re.compile(r"[!-~]{1,128}")
ACCESS_LINE = "{client} {method} {path} {status} {ms} ms id={request_id}"
ACCESS_EXTRAS = ("model", "tokens", "error", "prompt_tokens", "key")  # Programs read these: a new one goes last.
NO_CACHING = {
    "pragma": "no-cache",
    "cache-control": "no-cache, no-store, must-revalidate, private",
    "expires": "Thu, 01 Jan 1970 00:00:00 GMT",
    "x-content-type-options": "nosniff",
}

RouteGroup = Literal["inference", "management", "health", "console"]  # the metrics' `api` label


@dataclass
class RequestContext:
    """Who sent a request, and what the routes add to its log line."""

    id: str
    status: int | None = None
    model: str | None = None
    tokens: int = 0
    error: ServingError | None = None  # also one that came after the status was sent
    address: str = ""
    account: Account | None = None  # of its named key
    secret: str | None = field(default=None, repr=False)  # the key that it was let in with
    prompt_tokens: int = 0
    is_tokenized: bool = False  # Otherwise `prompt_tokens` is an estimate from the body's size.
    cached_tokens: int = 0
    generation: Request | None = None  # the last, if its body has several lines

    @property
    def key_name(self) -> str | None:
        return self.account.key.name if self.account else None

    def count(self, prompt_tokens: int, generated_tokens: int) -> None:
        self.prompt_tokens += prompt_tokens
        if self.account:
            self.account.count(prompt_tokens, generated_tokens)


Trace = Callable[[Scope, RequestContext, float], None]  # takes a request that has ended, and when it started


def context_of(scope: Scope) -> RequestContext:
    context: RequestContext = scope["rollserve.context"]
    return context


@dataclass
class RequestContextMiddleware:
    app: ASGIApp
    settings: ServerSettings
    metrics: Metrics
    error_rates: ErrorRates
    request_id_headers: Sequence[str]  # The first that is present gives the id.
    group_of: Callable[[str], RouteGroup]  # by path
    error_response: Callable[[str, ServingError], ASGIApp]  # by path
    trace: Trace | None

    def __post_init__(self) -> None:
        cors = {
            f"access-control-allow-{name}": getattr(self.settings, f"cors_allowed_{name}")
            for name in ("origin", "methods", "headers")
        }
        self._headers = [(name.encode(), value.encode()) for name, value in (NO_CACHING | cors).items() if value]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started = time.monotonic()
        headers = Headers(scope=scope)
        given = next(filter(None, map(headers.get, self.request_id_headers)), "")
        request_id = given if REQUEST_ID.fullmatch(given) else str(uuid.uuid4())
        address = scope["client"][0] if scope.get("client") else "unix"
        context = scope["rollserve.context"] = RequestContext(request_id, address=address)

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                context.status = message["status"]
                own = dict(message["headers"])
                common = (header for header in self._headers if header[0] not in own)
                message["headers"] = [*message["headers"], *common, (b"x-request-id", context.id.encode())]
            await send(message)

        try:
            await self.app(scope, receive, send_with_headers)
        except (Exception, asyncio.CancelledError) as raised:
            context.error = as_serving_error(raised, context.id)
            if context.status is None:
                await self.error_response(scope["path"], context.error)(scope, receive, send_with_headers)
        self._record(scope, context, time.monotonic() - started)
        if self.trace and self.group_of(scope["path"]) == "inference":
            self.trace(scope, context, started)

    def _record(self, scope: Scope, context: RequestContext, seconds: float) -> None:
        path, status, error = scope["path"], context.status, context.error
        group = self.group_of(path)
        if error and status == 200:
            status = status_of(error, self.settings)
        if error and group != "console":
            self.error_rates.record(error)
        unrecorded = group == "console" and not error  # Polling must not change the metrics that the console shows.
        if not unrecorded:
            self.metrics.requests.labels(group, str(status)).inc()
            if context.account:
                self.metrics.key_requests.labels(context.key_name, str(status)).inc()
        level = logging.DEBUG if group == "health" or unrecorded else logging.INFO
        if self.settings.access_log == "off" or not access_log.isEnabledFor(level):
            return
        # The query is left out: people put keys in it.
        entry = {
            "request_id": context.id,
            "client": context.address,
            "method": scope["method"],
            "path": path[:256],
            "status": status,
            "ms": round(seconds * 1000, 1),
            "model": context.model,
            "prompt_tokens": context.prompt_tokens if context.is_tokenized or context.account else 0,
            "tokens": context.tokens,
            "error": str(error) if error else None,
        }
        if context.account:
            entry["key"] = context.key_name
        if self.settings.access_log == "json":
            access_log.log(level, "%s", json.dumps({"time": round(time.time(), 3), **entry}))
        else:
            extras = "".join(f" {name}={entry[name]!r}" for name in ACCESS_EXTRAS if entry.get(name))
            access_log.log(level, "%s%s", ACCESS_LINE.format(**entry), extras)


def status_of(error: ServingError, settings: ServerSettings) -> int:
    return getattr(settings, error.status_setting) if error.status_setting else error.status


def as_serving_error(error: BaseException, request_id: str) -> ServingError:
    match error:
        case ServingError():
            return error
        case TooManyCharacters():
            return ContextLengthExceeded(str(error), error.parameter)
        case InvalidRequest():
            return InvalidInput(str(error), error.parameter)
        case ClientDisconnect():
            return ClientLeft()
        case asyncio.CancelledError():  # Only uvicorn cancels, as it closes.
            return Unavailable("the server is shutting down")
    log.error("Request %s failed", request_id, exc_info=error)
    return ServingError(f"an internal error; the server's log has it under the request id {request_id}")
