"""Gets a model's checkpoint onto this machine, and refuses at once what no worker could load."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from ..config.properties import ConfigError
from ..config.settings.model import ModelSettings
from ..errors import LoadFailed
from ..planning.memory import MemoryEstimate, measure
from .checkpoint import ADAPTER_CONFIG, CONFIG, Judge, Needs, adapter_in, has_weights, read_config, weights_in
from .downloads import Report, version_of
from .layout import innermost, only_archive
from .locations import Location, LocationKind, classify, is_archive, scheme_of
from .retrieval import retrieve

__all__ = ["Files", "Judge", "Peek", "Report", "fetch", "fetch_copy", "fetch_for_handler", "peek", "read_config"]

BASE_KEY = "base_model_name_or_path"


class Files(NamedTuple):
    path: Path
    footprint: MemoryEstimate
    config: dict[str, Any]
    adapter: Path | None = None  # a PEFT checkpoint, of which `path` holds the base


class Peek(NamedTuple):
    """What can be told of a `model_id` with no network and no unpacking."""

    kind: LocationKind | None  # none: it is invalid
    where: str = ""  # without credentials
    path: Path | None = None  # if the files are on disk
    config: dict[str, Any] | None = None  # config.json, if that is on disk; of the base, for an adapter
    adapter: bool = False
    problem: str | None = None  # why `fetch` would fail


def _classify(key: str, text: str, *bases: Path | None) -> Location:
    try:
        location = classify(text, *filter(None, bases), Path.cwd())
    except ConfigError as error:
        raise LoadFailed(f"{key}: {error}") from None
    if location.kind is not LocationKind.DIRECTORY:
        return location
    folder = innermost(location.path)
    archive = only_archive(folder)
    return Location(LocationKind.ARCHIVE, str(archive)) if archive else Location(LocationKind.DIRECTORY, str(folder))


def _checkpoint(settings: ModelSettings, directory: Path | None) -> Location:
    if settings.model_id:
        return _classify("option.model_id", settings.model_id, directory)
    if directory is None:
        raise LoadFailed("option.model_id is not set, and there is no model directory")
    return Location(LocationKind.DIRECTORY, str(directory))


def _base(adapter: Path, config: dict[str, Any], directory: Path | None) -> Location:
    if has_weights(adapter):  # As in transformers, a whole checkpoint beside the adapter is its base.
        return Location(LocationKind.DIRECTORY, str(adapter))
    key, name = f"{BASE_KEY} in {adapter / ADAPTER_CONFIG}", config.get(BASE_KEY)
    if not name or not isinstance(name, str):
        raise LoadFailed(f"{key} is not set, so the adapter's base model is unknown")
    location = _classify(key, name, adapter, directory)
    if location.kind is LocationKind.URL:  # The adapter's author would choose a host for us to contact.
        raise LoadFailed(f"{key} must be a hub id, a directory or s3://, not an http(s) URL")
    return location


def _bring(location: Location, settings: ModelSettings, report: Report, judge: Judge, needs: Needs | None) -> Path:
    if location.kind is LocationKind.DIRECTORY:
        return location.path
    if location.kind is not LocationKind.HUB:
        return retrieve(location, settings, report)
    from .sources.hub import download  # The hub client is slow to import, and local models do not need it.

    return download(location.address, settings, report, judge, needs)


def fetch(
    settings: ModelSettings, directory: Path | None, report: Report, judge: Judge, needs: Needs | None = None
) -> Files:
    """The directory with the checkpoint, and what loading it will take. Blocks while it downloads.

    With `needs`, only the shards that hold such a weight come from the hub.
    """
    location = _checkpoint(settings, directory)
    path, adapter = _bring(location, settings, report, judge, needs), None
    if (adapter_config := adapter_in(path)) is not None:
        adapter, location = path, _base(path, adapter_config, directory)
        path = _bring(location, replace(settings, revision=adapter_config.get("revision")), report, judge, needs)
    if not (path / CONFIG).is_file():
        advice = "it is the adapter's base" if adapter else "put the checkpoint there, or name one with option.model_id"
        raise LoadFailed(f"{location} has no {CONFIG}: {advice}")
    config = read_config(path / CONFIG)
    judge(config)
    return Files(path, measure(weights_in(path, needs), config), config, adapter)


def fetch_for_handler(settings: ModelSettings, directory: Path | None, report: Report) -> Files:
    """For code that finds its own weights. A hub id, or any text that is unknown to us, is left to it: the path is
    then the model's directory."""
    base, text = directory or Path.cwd(), settings.model_id
    try:
        location = classify(text, base) if text else None
    except ConfigError as error:
        if text and (scheme_of(text) in ("s3", "http", "https", "djl") or (is_archive(text) and not scheme_of(text))):
            raise LoadFailed(f"option.model_id: {error}") from None
        location = None
    if location is None or location.kind is LocationKind.HUB:
        return Files(base, MemoryEstimate(), {})
    path = (
        location.path
        if location.kind is LocationKind.DIRECTORY
        else retrieve(location, settings, report, as_it_is=True)
    )
    return Files(path, MemoryEstimate(), {})


def fetch_copy(settings: ModelSettings, original: Path, report: Report, *, for_handler: bool = False) -> Files | None:
    """For another machine: its own copy of an S3 or http(s) `model_id`, which the front end has at `original`."""
    if not scheme_of(settings.model_id or "") or not version_of(original):
        return None
    files = fetch_for_handler(settings, None, report) if for_handler else fetch(settings, None, report, lambda _: None)
    if version_of(files.adapter or files.path) != version_of(original):
        raise LoadFailed("option.model_id has changed since the model was loaded; load the model again")
    return files


def _on_disk(location: Location, revision: str | None) -> Path | None:
    if location.kind is not LocationKind.HUB:
        return location.path if location.kind is LocationKind.DIRECTORY else None
    from huggingface_hub.constants import HF_HUB_CACHE  # Unlike the client, this is quick to import.

    repository = Path(HF_HUB_CACHE, "models--" + location.address.replace("/", "--"))
    reference = repository / "refs" / (revision or "main")
    snapshot = repository / "snapshots" / (reference.read_text() if os.path.isfile(reference) else revision or "main")
    return snapshot if os.path.isdir(snapshot) else None


def peek(settings: ModelSettings, directory: Path | None) -> Peek:
    """A directory without a config.json is no `problem` here, since a handler may not need one."""
    seen = Peek(None)
    try:
        location = _checkpoint(settings, directory)
        path = _on_disk(location, settings.revision)
        seen = Peek(location.kind, str(location), path)
        # A snapshot may lack the adapter's weights only because they are still to be downloaded.
        if (
            path
            and (path / ADAPTER_CONFIG).is_file()
            and (location.kind is LocationKind.HUB or adapter_in(path) is not None)
        ):
            seen, adapter_config = seen._replace(adapter=True), read_config(path / ADAPTER_CONFIG)
            path = _on_disk(_base(path, adapter_config, directory), adapter_config.get("revision"))
        return seen._replace(config=read_config(path / CONFIG)) if path and (path / CONFIG).is_file() else seen
    except (LoadFailed, OSError, ValueError) as error:
        return seen._replace(problem=str(error))
