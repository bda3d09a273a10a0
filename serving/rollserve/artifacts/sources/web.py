"""Downloads one file over http(s), or the parts of a split one."""

import hashlib
import logging
import re
import ssl
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from urllib.parse import quote, unquote, urljoin, urlsplit
from urllib.request import getproxies, proxy_bypass

import httpx

from rollserve_engine.metadata.gguf.names import part_names
from rollserve_engine.protocol.control import LoadProgress
from rollserve_engine.storage.cache import Report, digest

from ...errors import LoadFailed, NotAllowed, NothingThere
from ...urls import hide_credentials, origin
from ..downloads import Downloads
from ..locations import Location, LocationKind
from .archives import inside, unpack

MAX_REDIRECTS = 10
HEADERS = {"User-Agent": "rollserve", "Accept-Encoding": "identity"}
LEFT_UNESCAPED = "%/:=&?~+!$,;'@()*[]"
SIGNATURE = re.compile(r"(x-amz-.*|x-goog-.*|signature|expires|awsaccesskeyid|key-pair-id|policy)=", re.IGNORECASE)
NETWORK_ERRORS = (httpx.HTTPError, httpx.InvalidURL, OSError, ValueError, ImportError)  # the last for a SOCKS proxy

Permit = Callable[[str], bool]  # whether a redirect may lead to this URL

logging.getLogger("httpcore").setLevel(logging.INFO)  # Its debug lines would show the signature in a redirect.


def _without_userinfo(url: str) -> str:
    parts = urlsplit(url)
    path, query = quote(parts.path, LEFT_UNESCAPED), quote(parts.query, LEFT_UNESCAPED)
    return parts._replace(netloc=parts.netloc.rpartition("@")[2], path=path, query=query, fragment="").geturl()


def _identity(url: str) -> str:
    """A URL that is signed afresh still names the same file."""
    address, _, query = _without_userinfo(url).partition("?")
    return f"{address}?{'&'.join(pair for pair in query.split('&') if not SIGNATURE.match(pair))}"


def _get(url: str, first: str, timeout: float, connections: ExitStack) -> httpx.Response:
    """Uses a bare transport, since an `httpx.Client` logs each URL with its signature, and keeps cookies."""
    timeouts = httpx.Timeout(timeout).as_dict()
    request = httpx.Request("GET", _without_userinfo(url), headers=HEADERS, extensions={"timeout": timeouts})
    given = urlsplit(first)
    if given.username is not None and origin(url) == origin(first):  # The password goes to its own origin only.
        request = next(httpx.BasicAuth(unquote(given.username), unquote(given.password or "")).auth_flow(request))
    proxy = None if proxy_bypass(request.headers["host"]) else getproxies().get(request.url.scheme)
    if proxy and "://" not in proxy:
        proxy = f"http://{proxy}"
    transport = httpx.HTTPTransport(verify=ssl.create_default_context(), proxy=proxy)  # the system's certificates
    reply = connections.enter_context(transport).handle_request(request)
    reply.headers.encoding = "latin-1"  # keeps the bytes of a Location in any encoding
    return reply


def _follow(location: Location, timeout: float, permit: Permit | None, connections: ExitStack) -> httpx.Response:
    url = location.address
    for _ in range(MAX_REDIRECTS + 1):
        reply = _get(url, location.address, timeout, connections)
        if reply.status_code == 200:
            return reply
        reply.close()
        if not reply.has_redirect_location:
            failure = NothingThere if reply.status_code in (404, 410) else LoadFailed
            raise failure(f"cannot download {location}: the server answered {reply.status_code}")
        previous, url = url, urljoin(url, quote(reply.headers["location"], LEFT_UNESCAPED + "#", "latin-1"))
        if urlsplit(url).scheme not in ("https", urlsplit(previous).scheme):
            raise LoadFailed(f"{location} redirects to {hide_credentials(url)}, which is not https")
        if permit and not permit(url):
            raise NotAllowed(f"{location} redirects to {hide_credentials(url)}, which is not in allowed_model_urls")
    raise LoadFailed(f"{location} redirects more than {MAX_REDIRECTS} times")


@contextmanager
def _opened(location: Location, timeout: float, permit: Permit | None) -> Iterator[httpx.Response]:
    with ExitStack() as connections:
        try:
            reply = _follow(location, timeout, permit, connections)
        except NETWORK_ERRORS as error:
            raise LoadFailed(f"cannot download {location}: {error}") from error
        yield reply


def read_into_memory(url: str, max_bytes: int, seconds: float, permit: Permit) -> bytes:
    location, content, deadline = Location(LocationKind.URL, url), bytearray(), time.monotonic() + seconds
    with _opened(location, seconds, permit) as reply:
        try:
            for data in reply.iter_raw():
                content += data
                if len(content) > max_bytes:
                    raise LoadFailed(f"{location} has more than {max_bytes} bytes, which is the limit")
                if time.monotonic() > deadline:
                    raise TimeoutError
        except httpx.HTTPError as error:
            raise LoadFailed(f"cannot download {location}: {error}") from error
    return bytes(content)


def _length(reply: httpx.Response) -> int | None:
    length = None if "transfer-encoding" in reply.headers else reply.headers.get("content-length")
    return int(length) if length else None


def _version(reply: httpx.Response) -> str | None:
    tag, changed = reply.headers.get("etag"), reply.headers.get("last-modified")
    return digest(tag, changed, _length(reply)) if tag or changed else None


def _save(reply: httpx.Response, location: Location, file: Path, downloads: Downloads, report: Report) -> str:
    """Returns the content's digest."""
    phase, total, done, content = f"downloading {location.name}", _length(reply) or 0, 0, hashlib.sha256()
    downloads.check_room(location, total)
    report(LoadProgress(phase, done, total, "bytes"))
    try:
        with file.open("wb") as out:
            for data in reply.iter_raw():  # Servers mark a .tar.gz as gzip-encoded, and mean the file as it is.
                done += len(data)
                downloads.check_size(location, done)
                content.update(data)
                out.write(data)
                report(LoadProgress(phase, done, total, "bytes"))
    except httpx.HTTPError as error:
        part = f"{done} of {total}" if total else done
        raise LoadFailed(f"the download of {location} was cut off after {part} bytes: {error}") from error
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
    downloads.check_online(location)
    with downloads.lock(location.name, (_identity(location.address), keep_as), report) as entry:
        report(LoadProgress(f"asking for {location.name}"))
        file = entry.scratch / "download"
        with _opened(location, timeout, permit) as reply:
            version = _version(reply)
            if version and (found := entry.find(version)):
                return found
            # A cut-off archive is noticed when it is unpacked.
            if keep_as and _length(reply) is None and "transfer-encoding" not in reply.headers:
                raise LoadFailed(f"{location} is sent with no length, so a cut-off download could not be told")
            content = _save(reply, location, file, downloads, report)

        def fill(folder: Path) -> None:
            if keep_as:
                file.rename(inside(folder, keep_as, location))
            else:
                unpack(file, folder, location.name, downloads, report)

        return entry.build(version or content, fill)


def _parts(location: Location) -> list[Location]:
    url = urlsplit(location.address)
    return [replace(location, address=url._replace(path=path).geturl()) for path in part_names(url.path)]


def download_gguf(
    location: Location, downloads: Downloads, report: Report, timeout: float, permit: Permit | None = None
) -> Path:
    """A directory with the file, or with all the parts of a split one."""
    parts = _parts(location)
    if len(parts) == 1:
        return download(location, location.name, downloads, report, timeout, permit)
    downloads.check_online(location)
    with downloads.lock(parts[0].name, [_identity(part.address) for part in parts], report) as entry:
        versions, contents, size = [], [], 0
        for part in parts:
            if permit and not permit(part.address):
                raise NotAllowed(f"{location} is split, and its part {part} is not in allowed_model_urls")
            report(LoadProgress(f"asking for {part.name}"))
            with _opened(part, timeout, permit) as reply:
                versions.append(_version(reply))
                size += _length(reply) or 0
        if all(versions) and (found := entry.find(digest(versions))):
            return found
        downloads.check_room(location, size)
        for number, (part, version) in enumerate(zip(parts, versions, strict=True)):
            with _opened(part, timeout, permit) as reply:
                if _version(reply) != version:
                    raise LoadFailed(f"{part} changed while it was downloaded; load it again once it is complete")
                contents.append(_save(reply, part, entry.scratch / str(number), downloads, report))

        def fill(folder: Path) -> None:
            for number, part in enumerate(parts):
                (entry.scratch / str(number)).rename(inside(folder, part.name, part))

        return entry.build(digest(versions if all(versions) else contents), fill)
