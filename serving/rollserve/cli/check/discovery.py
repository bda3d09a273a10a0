"""Finds the models that a path holds, or that the server would start with, and has each one planned."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from ...artifacts.downloads import Downloads
from ...artifacts.locations import OTHER_HUB_NAME, LocationKind, Source, is_archive, is_gguf_file, is_hub_id, scheme_of
from ...artifacts.model_directory import MODEL_FILES, innermost
from ...config.findings import Finding, Level, error, has_error, in_order, note
from ...config.properties import ConfigError
from ...config.server import TLS_FILES, ServerConfig
from ...errors import LoadFailed
from ...models.state.directory import StateDirectory
from ...models.state.records import SavedState
from ...models.state.restoring import Restored, restore
from ...models.store import listed_entries, locate, model_name, name_clashes, parse_entry, scan_store, startup_sources
from ...planning.placement import Machine
from ...planning.planner import ModelPlan, Planner
from ...urls import hide_credentials

# Enough for settings and code, which is what most archives hold; weights would take too long.
MAX_ARCHIVE_BYTES, MAX_UNPACKED_MB = 20_000_000, 200
CHECKPOINT_SUFFIXES = (".safetensors", ".bin", ".json")  # Such a file stands for its directory.


@dataclass
class CheckResult:
    server: ServerConfig
    findings: list[Finding]  # that concern no single model
    models: list[tuple[Source, ModelPlan | None]]  # None if its files are not at hand

    @property
    def ok(self) -> bool:
        return not (has_error(self.findings) or any(has_error(plan.findings) for _, plan in self.models if plan))


def is_remote(text: str) -> bool:
    """A URL, or `owner/name`. Where there is a folder `owner`, that is more likely a mistyped path."""
    owner, slash, name = text.partition("/")
    is_file = is_archive(name) or name.endswith(".properties")
    is_on_hub = is_hub_id(text) or OTHER_HUB_NAME.fullmatch(text)
    return bool(scheme_of(text) or (slash and is_on_hub and not is_file and not os.path.lexists(owner)))


def check_path(path: Path | str | None, server: ServerConfig, machine: Machine) -> CheckResult:
    """A `path` that is text `is_remote`."""
    findings = [*server.resolved.findings, *_missing_files(server)]
    directory = StateDirectory.of(server)
    state, problems = directory.examine() if directory else (SavedState(), [])
    findings += problems
    try:
        sources, found, file = _sources_at(path, server) if path else (*startup_sources(server), None)
    except (ConfigError, OSError) as failure:
        origin = hide_credentials(str(path or server.resolved.origin("load_models", "model_store")))
        problem = failure.strerror if isinstance(failure, OSError) else str(failure).removesuffix(f"; {failure.fix}")
        fix = getattr(failure, "fix", None) or "correct the path"
        return CheckResult(server, in_order([*findings, error(origin, str(problem), fix)]), [])
    restored = restore(state, sources, server, str(directory.file)) if directory and not path else Restored(sources)
    models = [(source, _plan(source, server, machine, file, findings)) for source in restored.startup]
    for source in (source for source, refusal in restored.registered if not refusal):
        own: list[Finding] = []
        models.append((source, plan := _plan(source, server, machine, None, own)))
        findings += _as_warnings(own)
        if plan:
            plan.findings = _as_warnings(plan.findings)
    return CheckResult(server, in_order([*findings, *found, *restored.findings]), models)


def _as_warnings(findings: list[Finding]) -> list[Finding]:
    """A saved model that does not load does not stop the server."""
    return [
        replace(one, level=Level.WARNING, problem=f"this saved model will not load: {one.problem}")
        if one.level is Level.ERROR
        else one
        for one in findings
    ]


def _sources_at(path: Path | str, server: ServerConfig) -> tuple[list[Source], list[Finding], Path | None]:
    """Also the path itself, if it is a file to read in place of serving.properties."""
    findings: list[Finding] = []
    file = None
    if isinstance(path, str):
        sources = [locate(path, Path())]
    elif path.is_dir():
        sources, findings = scan_store(path)
        if not sources:  # Taken for a model's directory, it tells what it lacks, and names a misnamed file.
            sources, findings = [Source(model_name(path.name), f"file:{path}/", path)], []
    elif not path.exists():
        raise FileNotFoundError(0, "there is no such file or directory")
    elif is_archive(path.name) or is_gguf_file(path):
        sources = [locate(str(path), Path())]
    else:
        file = None if path.name in MODEL_FILES or path.suffix in CHECKPOINT_SUFFIXES else path
        sources = [Source(model_name(path.stem if file else path.parent.name), f"file:{path}", path.parent)]
    sources = [_as_listed(source, server) for source in sources]
    return sources, [*findings, *name_clashes(sources)], file


def _missing_files(server: ServerConfig) -> Iterator[Finding]:
    for name in ("logging_config", *(TLS_FILES if server.settings.uses_tls else ())):
        if (entry := server.resolved.sources.get(name)) and not os.path.isfile(server.home / entry.value):
            yield error(entry.origin, f"{entry.key}: there is no file {server.home / entry.value}", "correct the path")


def _as_listed(source: Source, server: ServerConfig) -> Source:
    """`load_models=test::MPI=/opt/ml/model` gives that directory a name and an engine."""
    for entry in listed_entries(server):
        with contextlib.suppress(ConfigError):
            listed = parse_entry(entry, server.home)
            if listed.path and source.path and listed.path.resolve() == source.path.resolve():
                return listed
    return source


def _plan(
    source: Source, server: ServerConfig, machine: Machine, file: Path | None, findings: list[Finding]
) -> ModelPlan | None:
    if source.packed is None:
        return Planner(source, source.directory, server, machine, file).check()
    if source.packed.kind is not LocationKind.ARCHIVE or source.packed.path.stat().st_size > MAX_ARCHIVE_BYTES:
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
        plan = Planner(source, innermost(folder), server, machine).check()
    return _relocated(plan, name, str(archive))


def _relocated(plan: ModelPlan, folder: str, archive: str) -> ModelPlan:
    """Paths in the temporary folder become paths in the archive."""

    def moved(text: str) -> str:
        return text.replace(folder, archive)

    plan.findings = [replace(f, origin=moved(f.origin), problem=moved(f.problem)) for f in plan.findings]
    for entries in (plan.config.sources, plan.config.unknown):
        entries.update({name: replace(entry, origin=moved(entry.origin)) for name, entry in entries.items()})
    if plan.checkpoint:
        plan.checkpoint = plan.checkpoint._replace(where=moved(plan.checkpoint.where))
    if plan.handling and (code := plan.handling.code):
        plan.handling = replace(plan.handling, code=replace(code, entry=moved(code.entry)))
    return plan
