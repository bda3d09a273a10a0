"""Finds models: in a store, at a URL, or on the hub."""

import logging
import re
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import unquote, urlsplit

from ..config.entries import ConfigError, Entry
from ..config.model import PROPERTIES

log = logging.getLogger("rollserve.store")

MODEL_FILES = (PROPERTIES, "config.json", "model.py")
ARCHIVES = (".zip", ".mar", ".tar", ".tar.gz", ".tgz")
HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
SCHEME = re.compile(r"[a-zA-Z][\w+.-]*://")


@dataclass(frozen=True)
class Source:
    name: str
    url: str
    directory: Path | None  # none for a bare hub id
    version: str | None = None
    overrides: tuple[Entry, ...] = ()


def model_name(text: str) -> str:
    return re.sub(r"\W", "_", text, flags=re.ASCII)


def _visible(directory: Path) -> list[Path]:
    return sorted(entry for entry in directory.iterdir() if not entry.name.startswith(".") and entry.name != "__MACOSX")


def _is_model(directory: Path) -> bool:
    return any((directory / name).is_file() for name in MODEL_FILES)


def _from_directory(directory: Path) -> Source:
    """A directory that holds nothing but another, as archives often unpack, stands for that one."""
    while (
        not _is_model(directory)
        and len(entries := _visible(directory)) == 1
        and entries[0].is_dir()
        and not entries[0].is_symlink()
    ):
        directory = entries[0]
    return Source(model_name(directory.name), f"file:{directory}/", directory)


def from_hub(hub_id: str) -> Source:
    return Source(model_name(hub_id), hub_id, None, overrides=(Entry("option.model_id", hub_id, "the model's URL"),))


def local_path(url: str, base: Path) -> Path | None:
    """Where a URL points on this machine, whether or not anything is there."""
    if url.startswith("file:"):
        parts = urlsplit(url)
        return base / unquote(("" if parts.netloc == "localhost" else parts.netloc) + parts.path)
    return None if SCHEME.match(url) else base / (Path(url).expanduser() if url.startswith("~/") else url)


def locate(url: str, base: Path) -> Source:
    path = local_path(url, base)
    if path is None or url.endswith(ARCHIVES):
        kind = "archives are" if path else f"{url.partition(':')[0]}: URLs are"
        raise ConfigError(f"{kind} not supported; give a directory or a hub id")
    try:
        if path.is_dir():
            return _from_directory(path.resolve() if path.name in ("", "..") else path)
        if path.is_file():
            raise ConfigError(f"{path} is a file; give the directory that holds it")
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    if HUB_ID.fullmatch(url):
        return from_hub(url)
    raise ConfigError(f"there is no directory {path}, and {url!r} is not a hub id")


def parse_entry(entry: str, base: Path) -> Source:
    """`URL`, or `name[:version[:engine[:devices]]]=URL`."""
    prefix, separator, url = entry.partition("=")
    if not separator or re.search(r"[/?]", prefix):
        return locate(entry, base)
    source = locate(url, base)
    name, version, engine, devices = [*prefix.strip("[]").split(":", 3), "", "", ""][:4]
    overrides = [
        Entry(key, value, "load_models") for key, value in (("engine", engine), ("load_on_devices", devices)) if value
    ]
    return replace(source, name=name or source.name, version=version or None, overrides=(*source.overrides, *overrides))


def scan_store(store: Path) -> tuple[list[Source], list[str]]:
    """The store's models, and a warning for each entry that looks as if it was meant to be one."""
    if not store.is_dir():
        return [], [f"the model store {store} does not exist"]
    if _is_model(store):
        return [_from_directory(store)], []
    sources, warnings = [], []
    for entry in _visible(store):
        try:
            source = _from_directory(entry) if entry.is_dir() else None
        except OSError as error:
            warnings.append(f"{entry} is skipped: {error.strerror}")
            continue
        if source and source.directory and _is_model(source.directory):
            sources.append(source)
        elif source:
            warnings.append(f"{entry} is skipped: it has no {PROPERTIES} and no config.json")
        elif entry.name.endswith(ARCHIVES):
            warnings.append(f"{entry} is skipped: archives are not supported; unpack it")
    return sources, warnings


def startup_sources(store: Path, entries: list[str], base: Path, hub_model: str | None) -> list[Source]:
    """`entries` is `load_models`, and `hub_model` is HF_MODEL_ID."""
    if [entry.upper() for entry in entries] == ["NONE"]:
        return []
    if [entry.upper() for entry in entries] == ["ALL"]:
        sources, warnings = scan_store(store)
        for warning in warnings if store.is_dir() or not hub_model else ():
            log.warning("%s", warning)
    else:
        sources = [parse_entry(entry, base) for entry in entries]
    return [*sources, locate(hub_model, base)] if hub_model else sources
