"""Who may call what."""

import hmac
import ipaddress
from collections.abc import Sequence
from fnmatch import fnmatchcase
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from ..config.settings.server import ServerSettings
from ..errors import Forbidden, Unauthorized


def _given_key(authorization: str, is_aws: bool) -> str:
    """AWS's clients cannot send a bearer token, so their access key id stands for one. The signature is not checked."""
    scheme, _, token = authorization.partition(" ")
    if is_aws and scheme == "AWS4-HMAC-SHA256" and token.startswith("Credential="):
        return token.removeprefix("Credential=").rpartition("/aws4_request")[0].rsplit("/", 3)[0]  # date/region/service
    return token.strip() if scheme.lower() == "bearer" else ""


class RequireKey:
    def __init__(self, app: ASGIApp, keys: Sequence[str | None], setting: str) -> None:
        self._app, self._setting = app, setting
        self._keys = [key.encode() for key in keys if key]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._keys:
            is_aws = scope["path"].startswith("/endpoints/")
            given = _given_key(Headers(scope=scope).get("authorization", ""), is_aws).encode("latin-1")
            if not any(hmac.compare_digest(given, key) for key in self._keys):
                other_way = ", or that key as the AWS access key id" if is_aws else ""
                raise Unauthorized(f"this route needs the header `Authorization: Bearer <{self._setting}>`{other_way}")
        await self._app(scope, receive, send)


def _as_address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


class RefuseForeignPages:
    """A browser lets any page send requests to a local server, and one under a rebound name read the replies."""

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
        if not self._has_key and (origin or (local and local.is_loopback)) and not self._is_ours(host):
            raise Forbidden(f"management is not served under the name {host[:100]!r}; add it to allowed_hosts")
        await self._app(scope, receive, send)

    def _is_ours(self, host: str) -> bool:
        try:
            name = urlsplit(f"//{host}").hostname or ""
        except ValueError:
            return False
        return not name or bool(_as_address(name)) or any(fnmatchcase(name, pattern) for pattern in self._names)
