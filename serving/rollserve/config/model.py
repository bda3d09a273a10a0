"""Where a model's settings come from.

Strongest first: registration parameters, SageMaker's variables, serving.properties, OPTION_* variables, single-purpose
variables, the server's defaults.
"""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from . import variables
from .diagnostics import diagnose_settings, unread_files
from .findings import Level, warning
from .handler_source import HandlerSource, read_handler
from .properties import Entry, read_properties, refuse_errors
from .resolve import Layer, Resolved, Resolver
from .settings.model import QUANTIZED_DTYPES, TASK, VLLM_RUNNERS, ModelSettings
from .settings.table import attribute, bare, fold, rows
from .settings.value_types import CODE, FORMATS, closest
from .values import PLACEHOLDER, show_value, strip_quotes_and_comment
from .variables import Environment

PROPERTIES = "serving.properties"


@dataclass
class ModelConfig(Resolved[ModelSettings]):
    handler: HandlerSource = field(default_factory=HandlerSource)
    inherited: frozenset[str] = frozenset()  # the attributes that have the server's default for all models
    unreadable: bool = False  # nothing could be made of the file


def load_model_config(
    directory: Path | None, registration: Sequence[Entry], environ: Environment, server_defaults: Sequence[Layer] = ()
) -> ModelConfig:
    """Raises ConfigError, with every finding, if one of them is an error."""
    config = examine_model_config(directory, registration, environ, server_defaults)
    refuse_errors(config.findings)
    return config


def examine_model_config(
    directory: Path | None,
    registration: Sequence[Entry],
    environ: Environment,
    server_defaults: Sequence[Layer] = (),
    file: Path | None = None,
) -> ModelConfig:
    """Goes on past every error. `file` is read in place of the directory's serving.properties."""
    misnamed = list(unread_files(directory, PROPERTIES)) if directory and not file else []
    if directory and not file and os.path.lexists(directory / PROPERTIES):
        file = directory / PROPERTIES
    from_file, malformed = read_properties(file) if file else ([], [])
    table = rows(ModelSettings).values()
    hub_variables = variables.HUB_MODEL_VARIABLES if _is_hub_model(directory, registration, environ) else {}
    layers = [
        registration,
        *variables.overriding(environ, table),
        from_file,
        variables.prefixed(environ, "OPTION_", "option."),
        *variables.named(environ, hub_variables.items()),
        *variables.single_purpose(environ, (row for row in table if not row.server_wide)),
        *variables.inverted(environ),
    ]
    found = Resolver(ModelSettings, directory).resolve([*layers, *server_defaults])
    found.default_origin = str((file or directory or Path()).absolute())
    own = {entry.origin for layer in layers for entry in layer}
    config = ModelConfig(
        **vars(found),
        handler=read_handler(found.settings.entry_point, directory),
        inherited=frozenset(name for name, entry in found.sources.items() if entry.origin not in own),
        unreadable=bool(malformed and not from_file),
    )
    arguments = variables.prefixed(environ, "ARGS_")
    _clean_unknown(config, directory)
    _leave_to_handler(config)
    _drop_missing_formatter(config)
    _imply_quantization(config)
    _imply_task(config)
    config.findings += [
        *malformed,
        *misnamed,
        *diagnose_settings(config, config.handler, directory, arguments, environ),
    ]
    config.settings = replace(
        _with_implications(config),
        extra={key: entry.value for key, entry in config.unknown.items()},
        given=_given(config, [*layers, arguments], directory),
    )
    return config


def _is_hub_model(directory: Path | None, registration: Sequence[Entry], environ: Environment) -> bool:
    hub_id = environ.get("HF_MODEL_ID", "").strip()
    if hub_id and any(entry.value == hub_id for entry in registration):
        return True
    path = Path(environ.get("MODEL_SERVER_HOME", ""), hub_id)
    return bool(hub_id and directory and os.path.realpath(directory) == os.path.realpath(path))


def _clean_unknown(config: ModelConfig, directory: Path | None) -> None:
    for key, entry in config.unknown.items():
        text = strip_quotes_and_comment(entry.value, CODE, directory)
        config.unknown[key] = replace(entry, value=text)
        if config.handler.mentions(key) and text != entry.value.strip():
            problem = f"{entry.key} is read without its quotes or comment"
            config.findings.append(warning(entry.origin, problem, "write the value alone"))
        if config.handler.mentions(key) and text.startswith("{{") and PLACEHOLDER.fullmatch(text):
            problem = f"{entry.key} seems to hold an unfilled placeholder"
            config.findings.append(warning(entry.origin, problem, "put the real value in its place"))


def _leave_to_handler(config: ModelConfig) -> None:
    """A handler may give its own meaning to a key that only our back ends use, and DJL lets any value through."""
    for name, (entry, finding) in config.refused.items():
        row = rows(ModelSettings)[name]
        ours_alone = row.scope and not row.server_wide
        if ours_alone and config.handler.mentions(bare(entry.key)) and not PLACEHOLDER.search(entry.value):
            problem = f"only {config.handler.name} gets this value: for rollserve, {finding.problem}"
            config.findings[config.findings.index(finding)] = replace(finding, level=Level.WARNING, problem=problem)


def _drop_missing_formatter(config: ModelConfig) -> None:
    """As DJL does, fall back on the usual format."""
    name, handler = config.settings.output_formatter, config.handler
    if name is None or name in FORMATS or handler.may_read(name):
        return
    entry, guess = config.sources.pop("output_formatter"), closest(name, FORMATS, cutoff=0.65)
    where = f"in {handler.name}" if handler.name else "in a model.py"
    problem = f"{entry.key}={show_value(name)} has no effect: it is not a format, nor a function {where}"
    fix = f"did you mean {guess}?" if guess else f"define the function, or write one of {', '.join(FORMATS)}"
    config.findings.append(warning(entry.origin, problem, fix))
    config.settings = replace(config.settings, output_formatter=None)


def _imply_quantization(config: ModelConfig) -> None:
    settings = config.settings
    dtype = config.sources["dtype"].value.strip().lower() if "dtype" in config.sources else None
    older = {"load_in_8bit": settings.load_in_8bit and "int8", "load_in_4bit": settings.load_in_4bit and "int4"}
    for name, scheme in (older | {"dtype": dtype in QUANTIZED_DTYPES and dtype}).items():
        if scheme and "quantize" not in config.sources:
            config.settings, config.sources["quantize"] = replace(settings, quantize=scheme), config.sources[name]


def _imply_task(config: ModelConfig) -> None:
    """vLLM names the task with `convert` and `runner`."""
    settings, named = config.settings, []
    if settings.convert:
        named.append((settings.convert, config.sources["convert"]))
    if settings.runner in VLLM_RUNNERS:
        named.append((settings.runner, config.sources.pop("runner")))
        settings = replace(settings, runner="auto")
    if named and settings.task in (None, "auto"):
        name, config.sources["task"] = named[0]
        settings = replace(settings, task=TASK.parse(name))
    config.settings = settings


def _with_implications(config: ModelConfig) -> ModelSettings:
    settings = config.settings
    if settings.mpi_mode and settings.engine == "Python":
        settings, config.sources["engine"] = replace(settings, engine="MPI"), config.sources["mpi_mode"]
    if settings.max_input_len and settings.max_output_len and not settings.max_model_len:
        settings = replace(settings, max_model_len=settings.max_input_len + settings.max_output_len)
        config.sources["max_model_len"] = config.sources["max_output_len"]
    return settings


def _given(config: ModelConfig, layers: Sequence[Layer], directory: Path | None) -> dict[str, str]:
    """A key that lost to another name for the same setting is still there, since the handler may mean another thing."""
    table = rows(ModelSettings)
    texts: dict[str, tuple[str, str]] = {}
    for entry in (entry for layer in reversed(layers) for entry in layer):
        row = table.get(attribute(ModelSettings, entry.key) or "")
        text = strip_quotes_and_comment(entry.value, row.kind if row else CODE, directory)
        if not row or (text and not row.secret):
            texts[fold(entry.key)] = bare(entry.key), text
    for name, entry in config.sources.items():
        if not (table[name].secret or name in config.inherited):
            implied = attribute(ModelSettings, entry.key) != name
            text = str(getattr(config.settings, name)) if implied else entry.value
            texts[fold(table[name].key)] = bare(table[name].key), text
    return dict(texts.values())
