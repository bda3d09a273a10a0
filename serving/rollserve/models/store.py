"""Finds models: in a store, at a URL, or on the hub."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from rollserve_engine.metadata.gguf.names import is_gguf

from ..artifacts.gguf_choice import first_part, listed, models_among
from ..artifacts.locations import Location, LocationKind, Source, classify, is_archive, without_suffix
from ..artifacts.model_directory import checkpoint_in, entries_of, hub_snapshot, innermost, is_model, only_archive
from ..config.findings import Finding, error, warning
from ..config.model import PROPERTIES
from ..config.properties import ConfigError, Entry
from ..config.server import ServerConfig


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
    files = checkpoint_in(directory)
    name = directory.name if files == directory else directory.name.removeprefix("models--").replace("--", "/")
    return Source(model_name(name), f"file:{files}/", files)


def _naming(model_id: str) -> tuple[Entry]:
    return (Entry("option.model_id", model_id, "the model's URL"),)


def from_hub(hub_id: str) -> Source:
    return Source(model_name(without_suffix(hub_id)), hub_id, None, overrides=_naming(hub_id))


def _from_gguf(file: Path) -> Source:
    """Nothing beside the file applies to it: it may lie among any downloads."""
    file = file.absolute()
    name, first = model_name(without_suffix(file.name)), file.with_name(first_part(file.name))
    return Source(name, f"file:{first}", None, overrides=_naming(str(file)), file=first)


def locate(url: str, base: Path) -> Source:
    location = classify(url, base)
    if location.kind is LocationKind.GGUF:
        return _from_gguf(location.path)
    if location.kind is not LocationKind.DIRECTORY:
        return from_hub(url) if location.kind is LocationKind.HUB else _from_packed(location)
    try:
        return _from_directory(location.path)
    except OSError as failure:
        raise ConfigError(f"cannot read {location}: {failure.strerror}") from None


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


def scan_store(store: Path) -> tuple[list[Source], list[Finding]]:
    """The store's models, and a warning for each entry that looks as if it was meant to be one."""

    def skipped(problem: str) -> Finding:
        return warning(
            str(store),
            problem,
            f"a model's directory needs a {PROPERTIES}, a config.json, a model.py or one GGUF model",
        )

    if store.is_file() and is_archive(store.name):
        return [_from_archive(store)], []
    if store.is_file() and is_gguf(store.name):
        return [_from_gguf(store)], []
    if not store.is_dir():
        return [], [skipped(f"the model store {store} {'is not a directory' if store.exists() else 'does not exist'}")]
    if is_model(store) or hub_snapshot(store):
        return [_from_directory(store)], []
    sources, problems = [], []
    entries = entries_of(store)
    for entry in entries:
        try:
            if entry.is_dir():
                source = _from_directory(entry)
                files = models_among(os.listdir(source.directory)) if source.directory else []
                if source.directory is None or is_model(source.directory) or len(files) == 1:
                    sources.append(source)
                elif files:
                    problems.append(f"{entry} is skipped: no option.model_id chooses among {listed(files)}")
                else:
                    problems.append(f"{entry} is skipped: it has no {PROPERTIES} and no config.json")
            elif is_archive(entry.name) and entry.is_file():
                sources.append(_from_archive(entry))
        except OSError as failure:
            problems.append(f"{entry} is skipped: {failure.strerror}")
    # People unpack an archive where it lies.
    unpacked = {source.name: source.directory for source in sources if source.directory}
    twins = [source for source in sources if source.packed and source.name in unpacked]
    problems += [f"{twin.path} is skipped: {unpacked[twin.name]} has the same name" for twin in twins]
    sources = [source for source in sources if source not in twins]
    taken = {source.name: source.path for source in sources}
    for name in models_among(entry.name for entry in entries if os.path.isfile(entry)):
        if (source := _from_gguf(store / name)).name in taken:
            problems.append(f"{source.path} is skipped: {taken[source.name]} has the same name")
        else:
            sources.append(source)
            taken[source.name] = source.path
    return sources, list(map(skipped, problems))


def name_clashes(sources: list[Source]) -> Iterator[Finding]:
    first: dict[str, Source] = {}
    for source in sources:
        if (other := first.setdefault(source.title, source)) is not source:
            problem = f"two models have one name: this one and {other.url} are both named {source.name}"
            yield error(str(source.path or source.url), problem, "rename one, or name them in load_models")


def listed_entries(server: ServerConfig) -> list[str]:
    return re.findall(r"[^,\s]+", server.settings.load_models)


def startup_sources(
    server: ServerConfig, entries: Sequence[str] = (), *, on_demand: bool = True
) -> tuple[list[Source], list[Finding]]:
    """The models that the server starts with. `entries` are read in place of `load_models`.

    `on_demand`: in multi-model mode, leave the store to SageMaker, which registers each model itself.
    """
    entries, store = entries or listed_entries(server), server.home / server.settings.model_store
    keyword, hub_model = ",".join(entries).upper(), os.environ.get("HF_MODEL_ID")
    on_demand = on_demand and server.settings.sagemaker_multi_model
    sources: list[Source] = []
    findings: list[Finding] = []
    if keyword not in ("ALL", "NONE"):
        sources = [parse_entry(entry, server.home) for entry in entries]
    elif keyword == "ALL" and not on_demand and (store.exists() or not hub_model):
        try:
            sources, findings = scan_store(store)
        except OSError as failure:
            raise ConfigError(f"cannot read the model store {store}: {failure.strerror}") from None
    if hub_model and keyword != "NONE":
        try:
            extra = replace(locate(hub_model, server.home), variable="HF_MODEL_ID")
        except ConfigError as failure:
            raise ConfigError(f"$HF_MODEL_ID: {failure}") from None
        # On SageMaker it often names /opt/ml/model, which is the store too.
        places = [place for source in sources for place in (source.path, source.file and source.file.parent)]
        if not (extra.path and extra.path in places):
            if sources:
                problem = "this adds a model to the others, so /invocations needs a model_name"
                findings.append(warning("$HF_MODEL_ID", problem, "to name a model's weights, set OPTION_MODEL_ID"))
            sources.append(extra)
    if not (sources or on_demand):
        findings.append(
            warning(
                str(store), "there are no models", "put a model's directory or a GGUF file there, or name one with -m"
            )
        )
    return sources, [*findings, *name_clashes(sources)]
