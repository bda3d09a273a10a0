"""Finds models: in a store, at a URL, or on the hub."""

import logging
import re
from dataclasses import dataclass, replace
from pathlib import Path

from ..artifacts.layout import entries_of, innermost, is_model, only_archive
from ..artifacts.locations import Location, LocationKind, classify, is_archive, without_suffix
from ..config.findings import Finding, Level
from ..config.model import PROPERTIES
from ..config.properties import ConfigError, Entry

log = logging.getLogger("rollserve.store")


@dataclass(frozen=True)
class Source:
    name: str
    url: str  # for showing: it holds no credentials
    directory: Path | None  # none for a bare hub id, and where it is `packed`
    version: str | None = None
    overrides: tuple[Entry, ...] = ()
    packed: Location | None = None  # an archive, an S3 prefix or a URL, which becomes the directory once it is fetched
    variable: str | None = None  # that named it

    @property
    def path(self) -> Path | None:
        """The directory or the archive, if it is on this machine."""
        return self.packed.path if self.packed and self.packed.kind is LocationKind.ARCHIVE else self.directory


def model_name(text: str) -> str:
    return re.sub(r"\W", "_", text, flags=re.ASCII)


def _from_packed(location: Location) -> Source:
    url = str(location) if location.is_remote else f"file:{location.path}"
    return Source(model_name(without_suffix(location.name)), url, None, packed=location)


def _from_archive(archive: Path) -> Source:
    return _from_packed(Location(LocationKind.ARCHIVE, str(archive)))


def _from_directory(directory: Path) -> Source:
    directory = innermost(directory)
    if archive := only_archive(directory):
        return replace(_from_archive(archive), name=model_name(directory.name))
    return Source(model_name(directory.name), f"file:{directory}/", directory)


def from_hub(hub_id: str) -> Source:
    return Source(model_name(hub_id), hub_id, None, overrides=(Entry("option.model_id", hub_id, "the model's URL"),))


def locate(url: str, base: Path) -> Source:
    location = classify(url, base)
    if location.kind is not LocationKind.DIRECTORY:
        return from_hub(url) if location.kind is LocationKind.HUB else _from_packed(location)
    try:
        return _from_directory(location.path)
    except OSError as error:
        raise ConfigError(f"cannot read {location}: {error.strerror}") from None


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
    if store.is_file() and is_archive(store.name):
        return [_from_archive(store)], []
    if not store.is_dir():
        return [], [f"the model store {store} {'is not a directory' if store.exists() else 'does not exist'}"]
    if is_model(store):
        return [_from_directory(store)], []
    sources, warnings = [], []
    for entry in entries_of(store):
        try:
            if entry.is_dir():
                source = _from_directory(entry)
                if source.directory is None or is_model(source.directory):
                    sources.append(source)
                else:
                    warnings.append(f"{entry} is skipped: it has no {PROPERTIES} and no config.json")
            elif is_archive(entry.name) and entry.is_file():
                sources.append(_from_archive(entry))
        except OSError as error:
            warnings.append(f"{entry} is skipped: {error.strerror}")
    # People unpack an archive where it lies.
    unpacked = {source.name: source.directory for source in sources if source.directory}
    twins = [source for source in sources if source.packed and source.name in unpacked]
    warnings += [f"{twin.path} is skipped: {unpacked[twin.name]} has the same name" for twin in twins]
    return [source for source in sources if source not in twins], warnings


def startup_sources(store: Path, entries: list[str], base: Path, hub_model: str | None) -> list[Source]:
    """`entries` is `load_models`, and `hub_model` is HF_MODEL_ID."""
    if [entry.upper() for entry in entries] == ["NONE"]:
        return []
    if [entry.upper() for entry in entries] == ["ALL"]:
        try:
            sources, warnings = scan_store(store)
        except OSError as error:
            raise ConfigError(f"cannot read the model store {store}: {error.strerror}") from None
        for warning in warnings if store.is_dir() or not hub_model else ():
            log.warning("%s", warning)
    else:
        sources = [parse_entry(entry, base) for entry in entries]
    if not hub_model:
        return sources
    try:
        extra = replace(locate(hub_model, base), variable="HF_MODEL_ID")
    except ConfigError as error:
        raise ConfigError(f"$HF_MODEL_ID: {error}") from None
    # On SageMaker it often names /opt/ml/model, which is the store too.
    if extra.path and any(source.path == extra.path for source in sources):
        return sources
    if sources:
        problem = "this adds a model to the others, so /invocations needs a model_name"
        log.warning(Finding(Level.WARNING, "$HF_MODEL_ID", problem, "to name a model's weights, set OPTION_MODEL_ID"))
    return [*sources, extra]
