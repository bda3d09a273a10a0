"""Takes paths as people join them: with a slash too many, inside or at the end."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from urllib.parse import quote

from starlette.responses import RedirectResponse
from starlette.types import ASGIApp, Receive, Scope, Send


@dataclass
class NormalizePath:
    """In place of Starlette's redirect, whose absolute URL is wrong behind a proxy, and which many clients ignore."""

    app: ASGIApp
    serves_in_place: Callable[[str], bool]  # Other paths are redirected, so that a proxy's rules see the true one.

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        given, app = scope["path"], self.app
        if "//" in given or given.endswith("/"):
            path = re.sub("/+", "/", given).rstrip("/") or "/"
            if self.serves_in_place(path):
                scope["path"] = path
            elif path != given:
                # Relative, since a proxy may have cut a prefix off the path.
                target = "./" + "../" * (scope["raw_path"].count(b"/") - 1) + quote(path[1:], errors="replace")
                query = scope["query_string"].decode("latin-1")
                app = RedirectResponse(f"{target}?{query}" if query else target)
        await app(scope, receive, send)
