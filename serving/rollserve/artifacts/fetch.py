"""Gets a model's checkpoint onto this machine, or says what getting it would find."""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from rollserve_engine.metadata.gguf.model import GgufModel
from rollserve_engine.metadata.gguf.names import is_gguf
from rollserve_engine.storage.cache import Report, digest, version_of

from ..config.properties import ConfigError
from ..config.settings.model import ModelSettings
from ..errors import LoadFailed
from . import checkpoint
from .checkpoint import ADAPTER_CONFIG, CONFIG, ConfigCheck, WeightFilter
from .downloads import current_downloads
from .locations import Location, LocationKind, classify, is_archive, scheme_of, split_tag
from .model_directory import cache_folder, checkpoint_in, hub_snapshot, innermost, only_archive

# The load's own timer says what stalled. A socket's comes later, and only frees the thread and its lock.
SOCKET_GRACE = 2


def _unpack_local(archive: Path, report: Report) -> Path:
    from .sources.archives import unpack

    def state() -> str:
        try:
            status = archive.stat()
        except OSError as error:
            raise LoadFailed(f"cannot read {archive}: {error.strerror}") from error
        return digest(status.st_size, status.st_mtime_ns, status.st_ctime_ns)

    def fill(folder: Path) -> None:
        unpack(archive, folder, archive.name, downloads, report)
        if state() != version:
            raise LoadFailed(f"{archive} changed while it was unpacked")

    downloads = current_downloads()
    with downloads.lock(archive.name, str(archive.absolute()), report) as entry:
        version = state()
        return entry.build(version, fill)


def retrieve(
    location: Location,
    settings: ModelSettings,
    report: Report,
    *,
    as_it_is: bool = False,
    permit: Callable[[str], bool] | None = None,
) -> Path:
    """With `as_it_is`, only what is named as an archive is unpacked. `permit` judges each redirect."""
    if location.kind is LocationKind.ARCHIVE:
        return innermost(_unpack_local(location.path, report))
    untouched = as_it_is and not is_archive(location.name)
    if location.kind is LocationKind.S3:
        if not find_spec("boto3"):
            raise LoadFailed(f'{location} needs boto3; in the folder of rollserve, run: pip install ".[s3]"')
        from .sources import s3

        folder = s3.download(location, not as_it_is, current_downloads(), report)
    else:
        from .sources import web

        keep_as, timeout = location.name if untouched else None, settings.model_loading_timeout + SOCKET_GRACE
        if is_gguf(location.name):
            return web.download_gguf(location, current_downloads(), report, timeout, permit)
        folder = web.download(location, keep_as, current_downloads(), report, timeout, permit)
    return folder if untouched else innermost(folder)


def entry_point_is_url(settings: ModelSettings) -> bool:
    scheme = scheme_of(settings.entry_point or "")
    if scheme not in (None, "http", "https"):
        raise LoadFailed(f"option.entryPoint cannot be {scheme}://", "give a file, a module or an http(s) URL")
    return scheme is not None


def with_local_entry_point(settings: ModelSettings, report: Report) -> ModelSettings:
    """Downloads an `option.entryPoint` that is a URL."""
    if not (settings.entry_point and entry_point_is_url(settings)):
        return settings
    from .sources import web

    location = classify(settings.entry_point)
    name = location.name if location.name.endswith(".py") else "model.py"
    folder = web.download(location, name, current_downloads(), report, settings.model_loading_timeout + SOCKET_GRACE)
    return replace(settings, entry_point=str(folder / name))


BASE_KEY = "base_model_name_or_path"


class Files(NamedTuple):
    path: Path  # a directory, or the first part of a GGUF file
    weight_bytes: int
    config: dict[str, Any]
    adapter: Path | None = None  # a PEFT checkpoint, of which `path` holds the base
    weights: tuple[Path, ...] = ()
    gguf: GgufModel | None = None


class Preview(NamedTuple):
    """What can be told of a `model_id` with no network and no unpacking."""

    kind: LocationKind | None  # none: it is invalid
    where: str = ""  # without credentials
    path: Path | None = None  # if the files are on disk
    config: dict[str, Any] | None = None  # config.json, if that is on disk; of the base, for an adapter
    adapter: bool = False  # whether it is a PEFT checkpoint
    problem: LoadFailed | None = None  # what `fetch` would raise
    files: Files | None = None  # what it would return, if they are all on disk
    cached: Files | None = None  # of a hub id whose weights are in the cache; its other files may not be


def _classify(key: str, text: str, revision: str | None, *bases: Path | None) -> Location:
    try:
        location = classify(text, *filter(None, bases), Path.cwd())
    except ConfigError as error:
        raise LoadFailed(f"{key}: {error.problem}", error.fix) from None
    if location.kind is not LocationKind.DIRECTORY:
        return location
    folder = checkpoint_in(location.path, revision)
    archive = only_archive(folder)
    return Location(LocationKind.ARCHIVE, str(archive)) if archive else Location(LocationKind.DIRECTORY, str(folder))


def _checkpoint(settings: ModelSettings, directory: Path | None) -> Location:
    if settings.model_id:
        return _classify("option.model_id", settings.model_id, settings.revision, directory)
    if directory is None:
        raise LoadFailed("option.model_id is not set, and there is no model directory")
    return Location(LocationKind.DIRECTORY, str(directory))


def _base(adapter: Path, config: dict[str, Any], directory: Path | None) -> Location:
    if checkpoint.has_weights(adapter):  # As in transformers, a whole checkpoint beside the adapter is its base.
        return Location(LocationKind.DIRECTORY, str(adapter))
    key, name = f"{BASE_KEY} in {adapter / ADAPTER_CONFIG}", config.get(BASE_KEY)
    if not name or not isinstance(name, str):
        raise LoadFailed(f"{key} is not set, so the adapter's base model is unknown")
    location = _classify(key, name, config.get("revision"), adapter, directory)
    if location.kind is LocationKind.URL:  # The adapter's author would choose a host for us to contact.
        raise LoadFailed(f"{key} must be a hub id, a directory or s3://, not an http(s) URL")
    return location


def _bring(
    location: Location, settings: ModelSettings, report: Report, check: ConfigCheck, needs: WeightFilter | None
) -> Path:
    if location.kind in (LocationKind.DIRECTORY, LocationKind.GGUF):
        return location.path
    if location.kind is not LocationKind.HUB:
        return retrieve(location, settings, report)
    from .sources.hub import download  # The hub client is slow to import, and local models do not need it.

    return download(location.address, settings, report, check, needs)


def fetch(
    settings: ModelSettings,
    directory: Path | None,
    report: Report,
    check: ConfigCheck,
    needs: WeightFilter | None = None,
) -> Files:
    """Blocks while it downloads.

    With `needs`, only the shards that hold such a weight come from the hub.
    """
    location = _checkpoint(settings, directory)
    path, adapter = _bring(location, settings, report, check, needs), None
    if (adapter_config := checkpoint.adapter_in(path)) is not None:
        adapter, location = path, _base(path, adapter_config, directory)
        path = _bring(location, replace(settings, revision=adapter_config.get("revision")), report, check, needs)
    if files := _gguf_files(path, adapter):
        check(files.config)
        return files
    config = _read_config(settings, location, path, is_base=bool(adapter))
    check(config)
    return _files(path, config, adapter, needs)


def _files(path: Path, config: dict[str, Any], adapter: Path | None, needs: WeightFilter | None) -> Files:
    weights = tuple(checkpoint.weights_in(path, config, needs))
    return Files(path, sum(file.stat().st_size for file in weights), config, adapter, weights)


def _gguf_files(path: Path, adapter: Path | None) -> Files | None:
    """None unless the path is a GGUF file, or a directory that stands for one."""
    file = checkpoint.gguf_in(path) if path.is_dir() else path
    if file is None:
        return None
    model = checkpoint.read_gguf(file)
    size = sum(part.stat().st_size for part in model.files)
    return Files(model.files[0], size, dict(model.config), adapter, tuple(model.files), model)


def _read_config(settings: ModelSettings, location: Location, path: Path, *, is_base: bool) -> dict[str, Any]:
    if (path / CONFIG).is_file():
        return checkpoint.read_config(path / CONFIG)
    checkpoint.refuse_dangling_link(path / CONFIG)
    names = os.listdir(path)
    if "params.json" in names:  # Other formats need no config.json.
        checkpoint.refuse_other_weights(names, f"{location} has no {CONFIG}")
    if is_base:
        raise LoadFailed(f"{location} has no {CONFIG}: it is the adapter's base")
    if settings.model_id:
        raise LoadFailed(
            f"{location} has no {CONFIG}", "name a GGUF file, or the directory of a transformers checkpoint"
        )
    raise LoadFailed(
        f"no model is named, and {location} has no {CONFIG} and no model.py with a handler",
        "set option.model_id, or put a checkpoint or a handler there",
    )


def _handler_location(settings: ModelSettings, directory: Path | None) -> Location | None:
    """None for a hub id, a local file, or any text that is unknown to us: a handler makes of those what it will."""
    text = settings.model_id
    try:
        location = classify(text, directory or Path.cwd()) if text else None
    except ConfigError as error:
        if text and (scheme_of(text) in ("s3", "http", "https", "djl") or (is_archive(text) and not scheme_of(text))):
            raise LoadFailed(f"option.model_id: {error.problem}", error.fix) from None
        return None
    return location if location and location.kind not in (LocationKind.HUB, LocationKind.GGUF) else None


def fetch_for_handler(settings: ModelSettings, directory: Path | None, report: Report) -> Files:
    """For code that finds its own weights. Where there is nothing to fetch, the path is the model's directory."""
    location = _handler_location(settings, directory)
    if location and location.kind is not LocationKind.DIRECTORY:
        return Files(retrieve(location, settings, report, as_it_is=True), 0, {})
    return Files(location.path if location else directory or Path.cwd(), 0, {})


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
        return location.path if location.kind in (LocationKind.DIRECTORY, LocationKind.GGUF) else None
    snapshot = hub_snapshot(cache_folder(location.address), revision)
    if snapshot and any(is_gguf(file.name) for file in snapshot.rglob("*")):
        from .sources.hub import cached_gguf

        try:
            if parts := cached_gguf(location.address, snapshot):
                return parts[0] if all(map(Path.is_file, parts)) else None
        except LoadFailed:  # The hub may have more by now.
            return None
    return None if split_tag(location.address)[1] else snapshot


def preview(
    settings: ModelSettings, directory: Path | None, needs: WeightFilter | None = None, *, for_handler: bool = False
) -> Preview:
    """What `fetch`, or `fetch_for_handler`, would find."""
    seen = Preview(None)
    try:
        if for_handler:
            _handler_location(settings, directory)
            return seen
        location = _checkpoint(settings, directory)
        path = _on_disk(location, settings.revision)
        seen = Preview(location.kind, str(location), path)
        # A hub snapshot may lack files only because they are still to be downloaded.
        from_hub = location.kind is LocationKind.HUB
        if path and (path / ADAPTER_CONFIG).is_file() and (from_hub or checkpoint.adapter_in(path) is not None):
            seen, adapter_config = seen._replace(adapter=True), checkpoint.read_config(path / ADAPTER_CONFIG)
            location = _base(path, adapter_config, directory)
            path = _on_disk(location, adapter_config.get("revision"))
        adapter = seen.path if seen.adapter else None
        is_snapshot = location.kind is LocationKind.HUB and path and path.is_dir()  # It may have other tags' files.
        if path and not is_snapshot and (files := _gguf_files(path, adapter)):
            return seen._replace(config=files.config, files=None if from_hub and adapter else files)
        is_whole = location.kind is LocationKind.DIRECTORY and not (from_hub and location.path == seen.path)
        if path and (is_whole or (path / CONFIG).is_file()):
            seen = seen._replace(config=_read_config(settings, location, path, is_base=seen.adapter))
        if path and is_whole:
            files = _files(path, seen.config or {}, adapter, needs)
            seen = seen._replace(cached=files) if from_hub else seen._replace(files=files)
        elif path and seen.config:
            with suppress(LoadFailed):
                seen = seen._replace(cached=_files(path, seen.config, adapter, needs))
    except LoadFailed as error:
        return seen._replace(problem=error)
    except (OSError, ValueError) as error:
        return seen._replace(problem=LoadFailed(str(error)))
    return seen
