"""Access control: API keys, and the same-origin check."""

import hmac
import ipaddress
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from ..config.settings.server import ServerSettings
from ..errors import Forbidden, Unauthorized


def bearer_token(headers: Headers) -> str:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    return token.strip() if scheme.lower() == "bearer" else ""


@dataclass
class RequireKey:
    app: ASGIApp
    keys: Sequence[str]  # Any of them is accepted. With none, the route is open.
    setting: str  # named in the error
    read_key: Callable[[Headers], str] = bearer_token
    hint: str = ""  # added to the error

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self.keys:
            given = self.read_key(Headers(scope=scope)).encode("latin-1")
            if not any(hmac.compare_digest(given, key.encode()) for key in self.keys):
                raise Unauthorized(f"this route needs the header `Authorization: Bearer <{self.setting}>`{self.hint}")
        await self.app(scope, receive, send)


def _as_address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


class RequireSameOrigin:
    """Stops cross-site request forgery and DNS rebinding, by which any web page could manage a local server."""

    def __init__(self, app: ASGIApp, settings: ServerSettings) -> None:
        self._app = app
        self._names = ["localhost", "*.localhost", *(name.lower() for name in settings.allowed_hosts)]
        self._has_key = bool(settings.management_api_key or settings.api_key)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        host, origin = headers.get("host", "").lower(), headers.get("origin")
        if (origin and origin.lower().partition("://")[2] != host) or headers.get("sec-fetch-site") in (
            "cross-site",
            "same-site",
        ):
            raise Forbidden("a web page from another origin may not manage this server")
        local = _as_address((scope.get("server") or [""])[0])
        # Scripts reach a remote server by any name; they send no Origin, which a page must do to change anything.
        if not self._has_key and (origin or (local and local.is_loopback)) and not self._is_allowed(host):
            raise Forbidden(f"management is not served under the name {host[:100]!r}; add it to allowed_hosts")
        await self._app(scope, receive, send)

    def _is_allowed(self, host: str) -> bool:
        try:
            name = urlsplit(f"//{host}").hostname or ""
        except ValueError:
            return False
        return not name or bool(_as_address(name)) or any(fnmatchcase(name, pattern) for pattern in self._names)
