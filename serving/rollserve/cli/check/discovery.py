"""Forecasts for all the models that a path holds, or that the server would start with."""

import contextlib
import logging
import os
import re
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from ...artifacts.downloads import Downloads
from ...artifacts.layout import MODEL_FILES, innermost
from ...artifacts.locations import LocationKind, is_archive
from ...config.findings import Finding, error, has_error, in_order, note, warning
from ...config.model import PROPERTIES
from ...config.properties import ConfigError
from ...config.server import TLS_FILES, ServerConfig
from ...errors import LoadFailed
from ...models.store import Source, locate, model_name, parse_entry, scan_store, startup_sources
from ...planning.planner import Forecast, Machine, forecast

# Enough for settings and code, which is what most archives hold; weights would take too long.
LARGEST_ARCHIVE, MAX_UNPACKED_MB = 20_000_000, 200


@dataclass
class Survey:
    server: ServerConfig
    findings: list[Finding]  # that concern no single model
    models: list[tuple[Source, Forecast | None]]  # none: its files are not at hand

    @property
    def all_findings(self) -> list[Finding]:
        return [*self.findings, *(finding for _, seen in self.models if seen for finding in seen.findings)]

    @property
    def ok(self) -> bool:
        return not has_error(self.all_findings)


def survey(path: Path | None, server: ServerConfig, machine: Machine) -> Survey:
    findings, draft = [*server.resolved.findings, *_missing_files(server)], None
    try:
        if path is None:
            sources = _at_startup(server, findings)
        elif path.is_dir():
            sources = _in_store(path, findings)
        elif not path.exists():
            raise FileNotFoundError(0, "there is no such file or directory")
        elif is_archive(path.name):
            sources = [locate(str(path), Path())]
        else:
            draft = None if path.name in MODEL_FILES else path
            sources = [Source(model_name(path.stem if draft else path.parent.name), f"file:{path}", path.parent)]
    except (ConfigError, OSError) as failure:
        origin = str(path) if path else _origin(server, "load_models", "model_store")
        problem = failure.strerror if isinstance(failure, OSError) else str(failure)
        return Survey(server, in_order([*findings, error(origin, str(problem), "correct the path")]), [])
    if path:
        sources = [_as_listed(source, server) for source in sources]
    models = [(source, _forecast(source, server, machine, draft, findings)) for source in sources]
    return Survey(server, in_order([*findings, *_clashes(sources)]), models)


def _origin(server: ServerConfig, *names: str) -> str:
    entry = next(filter(None, map(server.resolved.sources.get, names)), None)
    return entry.origin if entry else str(server.home)


def _entries(server: ServerConfig) -> list[str]:
    return re.findall(r"[^,\s]+", server.settings.load_models)


def _missing_files(server: ServerConfig) -> Iterator[Finding]:
    addresses = (server.settings.inference_address, server.settings.management_address)
    encrypted = any(address and address.scheme == "https" for address in addresses)
    for name in ("logging_config", *(TLS_FILES if encrypted else ())):
        if (entry := server.resolved.sources.get(name)) and not os.path.isfile(server.home / entry.value):
            yield error(entry.origin, f"{entry.key}: there is no file {server.home / entry.value}", "correct the path")


def _skipped(message: str, store: Path) -> Finding:
    return warning(str(store), message, f"a model's directory needs a {PROPERTIES}, a config.json or a model.py")


def _in_store(store: Path, findings: list[Finding]) -> list[Source]:
    sources, skipped = scan_store(store)
    if not sources:  # Taken for a model's directory, it tells what it lacks, and names a misnamed file.
        return [Source(model_name(store.name), f"file:{store}/", store)]
    findings += [_skipped(message, store) for message in skipped]
    return sources


def _at_startup(server: ServerConfig, findings: list[Finding]) -> list[Source]:
    store, hub_model = server.home / server.settings.model_store, os.environ.get("HF_MODEL_ID")

    def collect(record: logging.LogRecord) -> bool:
        findings.append(record.msg if isinstance(record.msg, Finding) else _skipped(record.getMessage(), store))
        return False

    entries = _entries(server)
    on_demand = server.settings.sagemaker_multi_model and server.settings.load_models.upper() == "ALL"
    log = logging.getLogger("rollserve.store")
    log.addFilter(collect)
    try:
        sources = startup_sources(store, [] if on_demand else entries, server.home, hub_model)
    finally:
        log.removeFilter(collect)
    if not sources and not on_demand:
        findings.append(warning(str(store), "there are no models", "put a model's directory there"))
    return sources


def _as_listed(source: Source, server: ServerConfig) -> Source:
    """`load_models=test::MPI=/opt/ml/model` gives that directory a name and an engine."""
    for entry in _entries(server):
        with contextlib.suppress(ConfigError):
            listed = parse_entry(entry, server.home)
            if listed.path and source.path and listed.path.resolve() == source.path.resolve():
                return listed
    return source


def _clashes(sources: list[Source]) -> Iterator[Finding]:
    first: dict[tuple[str, str | None], Source] = {}
    for source in sources:
        if (other := first.setdefault((source.name, source.version), source)) is not source:
            problem = f"this model and {other.url} are both named {source.name}"
            yield error(str(source.path or source.url), problem, "rename one, or name them in load_models")


def _forecast(
    source: Source, server: ServerConfig, machine: Machine, draft: Path | None, findings: list[Finding]
) -> Forecast | None:
    if source.packed is None:
        return forecast(source.directory, source.overrides, server, machine, draft)
    if source.packed.kind is not LocationKind.ARCHIVE or source.packed.path.stat().st_size > LARGEST_ARCHIVE:
        why = "they are not on this machine" if source.packed.is_remote else "it is too large to unpack here"
        findings.append(note(str(source.packed), f"its files are not checked: {why}", "check an unpacked copy"))
        return None
    from ...artifacts.sources.archives import unpack

    archive = source.packed.path
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        try:
            unpack(archive, folder, archive.name, Downloads(folder, MAX_UNPACKED_MB), lambda progress: None)
        except LoadFailed as failure:
            findings.append(error(str(archive), str(failure), "pack it again"))
            return None
        seen = forecast(innermost(folder), source.overrides, server, machine)
    return _relocated(seen, name, str(archive))


def _relocated(seen: Forecast, folder: str, archive: str) -> Forecast:
    """Places in the temporary folder become places in the archive."""

    def moved(text: str) -> str:
        return text.replace(folder, archive)

    seen.findings = [replace(f, origin=moved(f.origin), problem=moved(f.problem)) for f in seen.findings]
    for entries in (seen.config.sources, seen.config.unknown):
        entries.update({name: replace(entry, origin=moved(entry.origin)) for name, entry in entries.items()})
    if seen.checkpoint:
        seen.checkpoint = seen.checkpoint._replace(where=moved(seen.checkpoint.where))
    if seen.plan and seen.plan.code:
        seen.plan = replace(seen.plan, code=replace(seen.plan.code, entry=moved(seen.plan.code.entry)))
    return seen
