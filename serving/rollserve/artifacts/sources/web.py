"""Downloads one file over http(s)."""

import base64
import hashlib
import http.client
import re
import urllib.request
from collections.abc import Callable
from pathlib import Path
from urllib.parse import quote, unquote, urljoin, urlsplit

from rollserve_engine.protocol.control import LoadProgress

from ...errors import LoadFailed, NotAllowed, NothingThere
from ...urls import hide_credentials, origin
from ..downloads import Downloads, Report, digest
from ..locations import Location
from .archives import CHUNK, inside, unpack

MAX_REDIRECTS = 10
REDIRECTS = (301, 302, 303, 307, 308)
LEFT_UNESCAPED = "%/:=&?~+!$,;'@()*[]"
SIGNATURE = re.compile(r"(x-amz-.*|x-goog-.*|signature|expires|awsaccesskeyid|key-pair-id|policy)=", re.IGNORECASE)
NETWORK_ERRORS = (OSError, http.client.HTTPException, ValueError)

Permit = Callable[[str], bool]  # whether a redirect may lead to this URL


def _without_userinfo(url: str) -> str:
    parts = urlsplit(url)
    path, query = quote(parts.path, LEFT_UNESCAPED), quote(parts.query, LEFT_UNESCAPED)
    return parts._replace(netloc=parts.netloc.rpartition("@")[2], path=path, query=query, fragment="").geturl()


def _identity(url: str) -> str:
    """A URL that is signed afresh still names the same file."""
    address, _, query = _without_userinfo(url).partition("?")
    return f"{address}?{'&'.join(pair for pair in query.split('&') if not SIGNATURE.match(pair))}"


def _get(url: str, first: str, timeout: float) -> http.client.HTTPResponse:
    """The password in the first URL goes to its own origin only."""
    headers, given = {"User-Agent": "rollserve"}, urlsplit(first)
    if given.username is not None and origin(url) == origin(first):
        pair = f"{unquote(given.username)}:{unquote(given.password or '')}"
        headers["Authorization"] = f"Basic {base64.b64encode(pair.encode()).decode()}"
    opener = urllib.request.OpenerDirector()  # with no handler for redirects, errors or other schemes
    for handler in (urllib.request.ProxyHandler(), urllib.request.HTTPHandler(), urllib.request.HTTPSHandler()):
        opener.add_handler(handler)
    reply: http.client.HTTPResponse = opener.open(
        urllib.request.Request(_without_userinfo(url), headers=headers), timeout=timeout
    )
    return reply


def _open(location: Location, timeout: float, permit: Permit | None) -> http.client.HTTPResponse:
    url = location.address
    for _ in range(MAX_REDIRECTS + 1):
        reply = _get(url, location.address, timeout)
        if reply.status == 200:
            return reply
        reply.close()
        if reply.status not in REDIRECTS or "location" not in reply.headers:
            failure = NothingThere if reply.status in (404, 410) else LoadFailed
            raise failure(f"cannot download {location}: the server answered {reply.status}")
        previous, url = url, urljoin(url, quote(reply.headers["location"], LEFT_UNESCAPED + "#", "latin-1"))
        if urlsplit(url).scheme not in ("https", urlsplit(previous).scheme):
            raise LoadFailed(f"{location} redirects to {hide_credentials(url)}, which is not https")
        if permit and not permit(url):
            raise NotAllowed(f"{location} redirects to {hide_credentials(url)}, which is not in allowed_model_urls")
    raise LoadFailed(f"{location} redirects more than {MAX_REDIRECTS} times")


def _version(reply: http.client.HTTPResponse) -> str | None:
    tag, changed = reply.headers["etag"], reply.headers["last-modified"]
    return digest(tag, changed, reply.length) if tag or changed else None


def _save(reply: http.client.HTTPResponse, location: Location, file: Path, downloads: Downloads, report: Report) -> str:
    """Returns the content's digest."""
    total, done, content = reply.length or 0, 0, hashlib.sha256()
    downloads.check_room(location, total)
    with file.open("wb") as out:
        while True:
            report(LoadProgress(f"downloading {location.name}", done, total, "bytes"))
            try:
                data = reply.read1(CHUNK)
            except NETWORK_ERRORS as error:
                raise LoadFailed(f"the download of {location} was cut off after {done} bytes: {error}") from error
            if not data:
                break
            done += len(data)
            downloads.check_size(location, done)
            content.update(data)
            out.write(data)
    if done < total:
        raise LoadFailed(f"the download of {location} was cut off after {done} of {total} bytes")
    return digest(content.hexdigest())


def download(
    location: Location,
    keep_as: str | None,
    downloads: Downloads,
    report: Report,
    timeout: float,
    permit: Permit | None = None,
) -> Path:
    """A directory with the file under the name `keep_as` or, without one, with what the file unpacks to."""
    with downloads.slot(location.name, (_identity(location.address), keep_as), report) as slot:
        report(LoadProgress(f"asking for {location.name}"))
        try:
            reply = _open(location, timeout, permit)
        except NETWORK_ERRORS as error:
            raise LoadFailed(f"cannot download {location}: {getattr(error, 'reason', error)}") from error
        file = slot.scratch / "download"
        with reply:
            version = _version(reply)
            if version and (found := slot.find(version)):
                return found
            if keep_as and reply.length is None and not reply.chunked:  # An archive shows by itself if it is whole.
                raise LoadFailed(f"{location} is sent with no length, so a cut-off download could not be told")
            content = _save(reply, location, file, downloads, report)

        def fill(folder: Path) -> None:
            if keep_as:
                file.rename(inside(folder, keep_as, location))
            else:
                unpack(file, folder, location.name, downloads, report)

        return slot.build(version or content, fill)
