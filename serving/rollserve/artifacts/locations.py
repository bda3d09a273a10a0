"""What a `model_id` or a model's URL points to. Decided with no network, and with nothing unpacked."""

import os
import re
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path, PurePosixPath
from urllib.parse import unquote, urlsplit

from rollserve_engine.metadata.gguf.header import MAGIC
from rollserve_engine.metadata.gguf.names import is_gguf, stem

from ..config.properties import ConfigError, Entry
from ..urls import hide_credentials, origin

ARCHIVES = (".zip", ".mar", ".tar", ".tar.gz", ".tgz")
HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
TAGGED_HUB_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*):(\w[\w./+-]*)", re.ASCII)  # The tag chooses a GGUF file.
# Other programs' ways to name a GGUF file on the hub.
OTHER_HUB_NAME = re.compile(r"(?:(?:hf|huggingface)\.co/(.+)|(\w[\w.-]*/\w[\w.-]*)/(.+\.gguf))", re.IGNORECASE)
SCHEME = re.compile(r"([a-zA-Z][\w+.-]*)://")
BUCKET = re.compile(r"[a-zA-Z0-9][\w.-]{1,254}", re.ASCII)
ALTERNATIVES = "give a directory, an archive, a GGUF file, a hub id, s3:// or http(s)://"


class LocationKind(StrEnum):
    DIRECTORY = "directory"
    ARCHIVE = "archive"
    GGUF = "GGUF file"
    HUB = "hub id"
    S3 = "s3"
    URL = "URL"


@dataclass(frozen=True)
class Location:
    kind: LocationKind
    address: str = field(repr=False)  # a path, an id or a URL; it may hold credentials, which `str` hides

    def __str__(self) -> str:
        return hide_credentials(self.address)

    @property
    def path(self) -> Path:
        return Path(self.address)

    @property
    def is_remote(self) -> bool:
        return self.kind in (LocationKind.S3, LocationKind.URL)

    @property
    def name(self) -> str:
        """The last segment."""
        if self.kind is not LocationKind.URL:
            return PurePosixPath(self.address).name
        url = urlsplit(self.address)
        return PurePosixPath(unquote(url.path)).name or url.hostname or ""


def is_archive(name: str) -> bool:
    return name.lower().endswith(ARCHIVES)


def is_gguf_file(path: Path) -> bool:
    """By its name, or else by its first bytes: Ollama names its files by their digests."""
    if is_gguf(path.name) or not path.is_file():
        return is_gguf(path.name) and os.path.lexists(path) and not path.is_dir()
    with path.open("rb") as content:
        return content.read(len(MAGIC)) == MAGIC


def is_hub_id(text: str) -> bool:
    """`models/llm.gguf` is far more often a mistyped path than a repository."""
    return bool(TAGGED_HUB_ID.fullmatch(text) or (HUB_ID.fullmatch(text) and not is_gguf(text)))


def split_tag(hub_id: str) -> tuple[str, str | None]:
    repository, _, tag = hub_id.partition(":")
    return repository, tag or None


def without_suffix(name: str) -> str:
    if is_gguf(name):
        return stem(name) or name
    return next((name[: -len(suffix)] or name for suffix in ARCHIVES if name.lower().endswith(suffix)), name)


def scheme_of(text: str) -> str | None:
    match = SCHEME.match(text)
    return match[1].lower() if match and match[1].lower() != "file" else None


def local_path(url: str, base: Path) -> Path | None:
    """Where a URL points on this machine, whether or not anything is there."""
    if url[:5].lower() == "file:":
        try:
            parts = urlsplit(url)
        except ValueError as error:
            raise ConfigError(f"{url!r} is not a usable file: URL: {error}") from None
        return base / unquote(("" if parts.netloc == "localhost" else parts.netloc) + parts.path)
    return None if SCHEME.match(url) else base / (Path(url).expanduser() if url.startswith("~/") else url)


def _on_the_web(url: str) -> Location:
    url = url.replace(" ", "%20")  # Unescaped, a blank would end the part that is masked.
    try:
        host = origin(url)[1]
    except ValueError:
        host = None
    if not host or not url.isprintable() or "\\" in urlsplit(url).netloc:
        shown = hide_credentials(re.sub(r"\s", "", url))
        raise ConfigError(f"{shown!r} has no usable host and port", "in a password, write / ? # as %2F %3F %23")
    return Location(LocationKind.URL, url)


def _remote(url: str, scheme: str) -> Location:
    if scheme in ("http", "https"):
        return _on_the_web(url)
    if scheme == "djl":
        raise ConfigError("djl:// names DJL's Java model zoo, which is not supported", ALTERNATIVES)
    if scheme != "s3":
        raise ConfigError(f"{scheme}:// URLs are not supported", ALTERNATIVES)
    if not BUCKET.fullmatch(url.split("/")[2]):
        raise ConfigError(f"{hide_credentials(url)!r} does not name a bucket", "write s3://bucket/prefix")
    return Location(LocationKind.S3, "s3" + url[2:])


def classify(text: str, *bases: Path) -> Location:
    """A relative path is tried under each base, and beats a hub id. Raises ConfigError, with the reason."""
    if scheme := scheme_of(text):
        return _remote(text, scheme)
    paths = [path for base in bases if (path := local_path(text, base))]
    for path in paths:
        try:
            if path.is_dir():
                return Location(LocationKind.DIRECTORY, str(path.resolve() if path.name in ("", "..") else path))
            if path.is_file() and is_archive(path.name):
                return Location(LocationKind.ARCHIVE, str(path))
            if is_gguf_file(path):
                return Location(LocationKind.GGUF, str(path))
        except OSError as error:
            raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    if file := next(filter(os.path.isfile, paths), None):
        problem = f"{file} is a file, and no archive ({', '.join(ARCHIVES)}) or GGUF file"
        raise ConfigError(problem, "give the directory that holds it")
    if is_archive(text):
        raise ConfigError(f"there is no archive {paths[0]}")
    if is_hub_id(text):
        return Location(LocationKind.HUB, text)
    under = "" if os.path.isabs(text) or text.startswith("file:") else f" in {bases[0]}"
    other, what = OTHER_HUB_NAME.fullmatch(text), "file" if is_gguf(text) else "directory"
    meant = ":".join(filter(None, other.groups())) if other else ""
    fix = f"for the hub's model, write {meant}" if is_hub_id(meant) else None
    raise ConfigError(f"there is no {what} {hide_credentials(text)!r}{under}, and it is not a hub id", fix)


@dataclass(frozen=True)
class Source:
    name: str
    url: str  # for showing: it holds no credentials
    directory: Path | None  # none for a bare hub id or GGUF file, and where it is `packed`
    version: str | None = None
    overrides: tuple[Entry, ...] = ()
    packed: Location | None = None  # an archive, an S3 prefix or a URL, which becomes the directory once it is fetched
    variable: str | None = None  # that named it
    file: Path | None = None  # a bare GGUF file

    @property
    def title(self) -> str:
        return f"{self.name}:{self.version}" if self.version else self.name

    @property
    def path(self) -> Path | None:
        """The directory, the archive or the file, if it is on this machine."""
        if self.packed and self.packed.kind is LocationKind.ARCHIVE:
            return self.packed.path
        return self.directory or self.file
