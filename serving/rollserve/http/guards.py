"""Access control: API keys, and the same-origin check."""

import hmac
import ipaddress
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from fnmatch import fnmatchcase
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from ..config.keys import NamedKey
from ..config.settings.server import ServerSettings
from ..errors import Forbidden, Unauthorized
from .context import context_of
from .keyring import Keyring

named_key: ContextVar[NamedKey | None] = ContextVar("named_key", default=None)  # of the request being handled


def bearer_token(headers: Headers) -> str:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    return token.strip() if scheme.lower() == "bearer" else ""


@dataclass
class RequireKey:
    app: ASGIApp
    keys: Sequence[str]  # Any of them is accepted. With none, and no keyring, the route is open.
    setting: str  # named in the error
    read_key: Callable[[Headers], str] = bearer_token
    hint: str = ""  # added to the error
    keyring: Keyring | None = None
    takes_named_keys: bool = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not (self.keys or self.keyring):
            await self.app(scope, receive, send)
            return
        context, secret = context_of(scope), self.read_key(Headers(scope=scope))
        given = secret.encode("latin-1")
        if not any(hmac.compare_digest(given, key.encode()) for key in self.keys):
            context.account = self.keyring.find(given) if self.keyring else None
            unset = "" if self.keys or self.takes_named_keys else "; the server has none, so the route is closed"
            if not context.account:
                header = f"`Authorization: Bearer <{self.setting}>`"
                raise Unauthorized(f"this route needs the header {header}{self.hint}{unset}")
            if not self.takes_named_keys:
                raise Forbidden(f"a named key does not open this route, which needs {self.setting}{unset}")
        context.secret = secret
        before = named_key.set(context.account.key if context.account else None)
        try:
            await self.app(scope, receive, send)
        finally:
            named_key.reset(before)


def _as_address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


def _name_of(host: str) -> str | None:
    """Without its port. None if it is malformed."""
    try:
        return urlsplit(f"//{host}").hostname or ""
    except ValueError:
        return None


class RequireSameOrigin:
    """Stops cross-site request forgery and DNS rebinding, by which any web page could manage a local server."""

    def __init__(self, app: ASGIApp, settings: ServerSettings) -> None:
        self._app = app
        self._listed = [name.lower() for name in settings.allowed_hosts]
        self._names = ["localhost", "*.localhost", *self._listed]
        self._has_key = bool(settings.management_api_key or settings.api_key)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        host, site = headers.get("host", "").lower(), headers.get("sec-fetch-site")
        origin = headers.get("origin", "").lower()
        name = _name_of(page := origin.partition("://")[2])
        # A proxy may rewrite `Host`, or drop its port. Then the browser's word counts, or the operator's list.
        is_proxied = site == "same-origin" or (name in self._listed and (host == name or _name_of(host) != name))
        if site in ("cross-site", "same-site") or (origin and page != host and not is_proxied):
            raise Forbidden("a web page from another origin may not manage this server; list a proxy in allowed_hosts")
        local = _as_address((scope.get("server") or [""])[0])
        # Scripts reach a remote server by any name; they send no Origin, which a page must do to change anything.
        for given in (host, page) if not self._has_key and (origin or (local and local.is_loopback)) else ():
            if not self._is_allowed(given):
                raise Forbidden(f"management is not served under the name {given[:100]!r}; add it to allowed_hosts")
        await self._app(scope, receive, send)

    def _is_allowed(self, host: str) -> bool:
        if (name := _name_of(host)) is None:
            return False
        return not name or bool(_as_address(name)) or any(fnmatchcase(name, pattern) for pattern in self._names)
