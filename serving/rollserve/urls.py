"""URLs as they may be shown, and whether one lies under another."""

import re
from urllib.parse import unquote, urlsplit

AFTER_SCHEME = re.compile(r"(?<=://)\S+")
# A password may hold an unescaped `/`; a port before the path is not one.
USERINFO = re.compile(r"\A(?:[^/:]*:(?!\d+/).*|[^/]*)@")
PUNCTUATION = ":;,)'\""
DEFAULT_PORTS = {"http": 80, "https": 443}


def _hide(match: re.Match[str]) -> str:
    text = match[0].rstrip(PUNCTUATION)
    address, mark, query = text.partition("?")
    if "@" in query and re.match(r"[^/]*$|[^/:]*:(?!\d+/)", address):  # The `?` may be part of a password.
        return "***" + match[0][len(text) :]
    address = "://".join(USERINFO.sub("***@", piece) for piece in address.split("://"))
    return address + (mark and "?***") + match[0][len(text) :]


def hide_credentials(text: str) -> str:
    """Masks the user, the password and the query, which may be a signature, of every URL in the text."""
    return AFTER_SCHEME.sub(_hide, text)


def origin(url: str) -> tuple[str, str | None, int | None]:
    """Raises ValueError for a malformed host or port."""
    parts = urlsplit(url)
    return parts.scheme, parts.hostname, DEFAULT_PORTS.get(parts.scheme) if parts.port is None else parts.port


def _segments(url: str) -> list[str]:
    """With the bucket first, for S3, whose names are literal: they have no query and no escapes."""
    if urlsplit(url).scheme == "s3":
        return url.split("/")[2:]
    return [unquote(segment) for segment in urlsplit(url).path.split("/")[1:]]


def _may_climb(segment: str) -> bool:
    """Servers differ: some decode twice, take a backslash for a slash, or drop what follows a `;`."""
    return any(part.partition(";")[0].strip() == ".." for part in re.split(r"[/\\]", unquote(unquote(segment))))


def is_under(url: str, prefix: str) -> bool:
    """By scheme, host, port and whole segments of the path."""
    try:
        if origin(url) != origin(prefix) or not origin(url)[1] or not url.isprintable():
            return False
    except ValueError:
        return False
    segments, wanted = _segments(url), _segments(prefix.rstrip("/"))
    return segments[: len(wanted)] == wanted and not any(map(_may_climb, segments))
