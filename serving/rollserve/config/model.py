"""Where a model's settings come from, and which combinations cannot be served.

Strongest first: registration parameters, serving.properties, OPTION_* variables, single-purpose variables, the server's
defaults.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from . import inert
from .entries import Entry, read_properties
from .model_settings import ModelSettings
from .resolve import Resolved, Resolver, nearest
from .server_settings import ServerSettings
from .table import attributes, fold, rows

PROPERTIES = "serving.properties"
PREFIX = "OPTION_"


def load_model_config(
    directory: Path | None,
    registration: Sequence[Entry],
    environ: Mapping[str, str],
    server_defaults: Sequence[Sequence[Entry]] = (),
) -> Resolved[ModelSettings]:
    file = directory / PROPERTIES if directory else None
    options = [
        Entry("option." + name.removeprefix(PREFIX).lower(), value, f"${name}")
        for name, value in environ.items()
        if name.startswith(PREFIX) and value
    ]
    single_purpose = [
        Entry(row.key, environ[name], f"${name}")
        for row in rows(ModelSettings).values()
        for name in row.variables
        if environ.get(name)
    ]
    from_file = read_properties(file) if file and file.exists() else []

    resolver = Resolver(ModelSettings, inert.MODEL_KEYS)
    resolved = resolver.resolve([registration, from_file, options, single_purpose, *server_defaults])
    entries = [*resolved.sources.values(), *resolver.unknown.values()]
    resolved.settings = replace(
        resolved.settings,
        extra={key: entry.value for key, entry in resolver.unknown.items()},
        given={entry.key.removeprefix("option."): entry.value.strip() for entry in entries},
    )
    if not resolved.settings.backend_class:  # A back end of the user's own may read any key.
        for key, entry in resolver.unknown.items():
            elsewhere = "it is a server key, for config.properties" if key in attributes(ServerSettings) else None
            resolved.warnings.append(resolver.explain_unknown(entry, elsewhere))
    resolved.warnings += _unprefixed_variables(environ) + _substitutions(resolved) + _unread_files(directory)
    return resolved


def _unprefixed_variables(environ: Mapping[str, str]) -> list[str]:
    warnings = []
    for row in rows(ModelSettings).values():
        name = fold(row.key).upper()
        # One-word names such as ENV and TASK belong to other programs.
        if "_" in name and environ.get(name):
            effect = "is used only where nothing else sets it" if name in row.variables else "has no effect"
            warnings.append(f"${name} {effect}; the variable for {row.key} is {PREFIX}{name}")
    return warnings


def _substitutions(resolved: Resolved[ModelSettings]) -> list[str]:
    settings, notes = resolved.settings, {}
    if settings.engine not in ("Python", "DeepSpeed", "Petals"):
        notes["engine"] = "runs as Python workers, and needs no MPI"
    if settings.rolling_batch not in (None, "auto", "deepspeed", "petals", "disable"):
        notes["rolling_batch"] = "is served by rollserve's own rolling batcher"
    entry_point = settings.entry_point or ""
    if entry_point.startswith("djl_python.") and entry_point not in ("djl_python.huggingface", "djl_python.deepspeed"):
        notes["entry_point"] = "is served by rollserve's own text generation"
    if settings.enable_streaming and settings.output_formatter is None:
        notes["enable_streaming"] = "streams jsonlines; for one JSON document, set option.output_formatter=json"
    elif settings.enable_streaming and settings.output_formatter != "json":
        notes["enable_streaming"] = (
            f"has no effect: option.output_formatter={settings.output_formatter} streams already"
        )
    if settings.revision and not settings.model_id:
        notes["revision"] = "has no effect without a hub id in option.model_id"
    entries = [(resolved.sources[name], note) for name, note in notes.items()]
    return [f"{entry.origin}: {entry.key}={entry.value.strip()} {note}" for entry, note in entries]


def _unread_files(directory: Path | None) -> list[str]:
    warnings = []
    for file in sorted(directory.iterdir()) if directory else ():
        if file.name != PROPERTIES and not file.name.startswith(".") and nearest(file.name, [PROPERTIES]):
            warnings.append(f"{file} is not read: the name must be {PROPERTIES}")
    return warnings
