"""The console's files, which hold no data and so need no key."""

from collections.abc import Mapping
from functools import cache
from pathlib import Path

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, RedirectResponse, Response
from starlette.routing import Match, Route
from starlette.types import Scope

from ..config.settings.value_types import Address

PATH = "/console"
STATIC = Path(__file__).with_name("static")
# Not `mimetypes`, whose type for a script depends on the machine.
MEDIA_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
POLICY = (
    "default-src 'none'",
    *(f"{kind}-src 'self'" for kind in ("script", "style", "img", "connect")),
    *(f"{directive} 'none'" for directive in ("base-uri", "form-action", "frame-ancestors", "trusted-types")),
    "require-trusted-types-for 'script'",  # The browser itself refuses to make markup of a string.
)
HEADERS = {"content-security-policy": "; ".join(POLICY), "referrer-policy": "same-origin"}


@cache
def _files() -> dict[str, tuple[bytes, str]]:
    files = (file for file in STATIC.rglob("*") if file.suffix in MEDIA_TYPES)
    return {file.relative_to(STATIC).as_posix(): (file.read_bytes(), MEDIA_TYPES[file.suffix]) for file in files}


async def _file(request: Request) -> Response:
    name = "/".join(request.path_params.values())
    # The page is served only at PATH, to which its links are relative.
    if name == "index.html" or (found := _files().get(name or "index.html")) is None:
        raise HTTPException(404)
    return Response(found[0], headers=HEADERS, media_type=found[1])


class BrowserRoute(Route):
    """To any other client it does not exist."""

    def matches(self, scope: Scope) -> tuple[Match, Scope]:
        match, child = super().matches(scope)
        wanted = match is Match.FULL and "text/html" in Headers(scope=scope).get("accept", "")
        return (match, child) if wanted else (Match.NONE, {})


async def _to_console(request: Request) -> Response:
    return RedirectResponse(f".{PATH}")  # Relative, since a proxy may have cut a prefix off the path.


def page_routes(apis: Mapping[str, str | None]) -> list[Route]:
    """`apis` are those at this address, each with the name of the setting whose key it asks for."""

    async def list_apis(request: Request) -> Response:
        return JSONResponse({api: {"key": setting} for api, setting in apis.items()})

    files = [Route(PATH + path, _file) for path in ("", "/{name}", "/{folder}/{name}")]
    return [Route(f"{PATH}/apis", list_apis), *files, BrowserRoute("/", _to_console)]


def console_url(address: Address) -> str | None:
    """None where no browser can go."""
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(address.host, address.host)
    return None if address.scheme == "unix" else f"{address._replace(host=host)}{PATH}"
