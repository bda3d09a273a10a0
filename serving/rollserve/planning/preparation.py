"""All that a model needs before a worker can start."""

from collections.abc import Sequence
from dataclasses import replace
from os import environ
from pathlib import Path

from rollserve_engine.metadata.architectures import Config, unsupported_reason
from rollserve_engine.metadata.petals import TOKENIZER_VARIABLE, petals_unsupported_reason
from rollserve_engine.metadata.tasks import task_unsupported_reason

from ..artifacts.environments.python import Interpreter
from ..artifacts.fetch import Report, fetch, fetch_for_handler
from ..artifacts.retrieval import retrieve
from ..config.model import load_model_config
from ..config.properties import Entry
from ..config.settings.model import ModelSettings
from ..errors import LoadFailed
from ..models.store import Source
from . import petals
from .mode import Mode, UserCode, find_code, needs_checkpoint, plan_mode
from .spec import ModelSpec


def checkpoint_unsupported_reason(settings: ModelSettings, code: UserCode | None, config: Config) -> str | None:
    """Why a checkpoint with this config.json cannot be served under these settings, if that is so."""
    plan = plan_mode(settings, code, config)
    if settings.names_petals:
        return petals.invalid_settings_reason(settings, plan) or petals_unsupported_reason(config)
    return unsupported_reason(config) if plan.mode is Mode.ROLLING else task_unsupported_reason(plan.task, config)


def open_source(
    source: Source, report: Report, defaults: Sequence[Sequence[Entry]] = ()
) -> tuple[ModelSettings, Path | None]:
    """For a command that runs without a server: the model's settings, and its directory, fetched if need be."""
    directory = source.directory
    if source.packed:
        directory = retrieve(source.packed, load_model_config(None, (), environ, defaults).settings, report)
    return load_model_config(directory, source.overrides, environ, defaults).settings, directory


def prepare(name: str, settings: ModelSettings, directory: Path | None, report: Report) -> ModelSpec:
    """Blocks while it downloads and builds. Raises LoadFailed or ConfigError."""
    code = find_code(settings, directory)

    def judge(config: Config) -> None:
        if reason := checkpoint_unsupported_reason(settings, code, config):
            raise LoadFailed(reason)

    if settings.names_petals:
        if reason := petals.invalid_settings_reason(settings, plan_mode(settings, code, {})):
            raise LoadFailed(reason)
        files = petals.fetch_for_client(settings, directory, report, judge)
        settings = replace(settings, dht_prefix=petals.prefix_of(settings, directory, files.config))
    elif needs_checkpoint(settings, code):
        files = fetch(settings, directory, report, judge)
    else:
        files = fetch_for_handler(settings, directory, report)
    interpreter = prepare_interpreter(settings, directory, files.path, report)
    plan = plan_mode(settings, code, files.config, files.path)
    return with_draft(ModelSpec(name, settings, directory, *files, plan=plan, interpreter=interpreter), report)


def with_draft(spec: ModelSpec, report: Report) -> ModelSpec:
    settings = spec.settings
    unused = settings.names_petals or settings.backend_class or spec.plan.mode is not Mode.ROLLING
    if unused or not settings.speculative_draft_model or settings.speculative_length == 0:
        return spec

    def judge(config: Config) -> None:
        if reason := unsupported_reason(config):
            raise LoadFailed(reason)

    try:
        named = replace(settings, model_id=settings.speculative_draft_model, revision=None)
        files = fetch(named, spec.directory, report, judge)
    except LoadFailed as error:
        raise LoadFailed(f"option.speculative_draft_model: {str(error).removeprefix('option.model_id: ')}") from error
    footprint = replace(spec.footprint, draft_bytes=files.footprint.file_bytes)
    return replace(spec, draft=files.path, footprint=footprint)


def prepare_interpreter(
    settings: ModelSettings, directory: Path | None, checkpoint: Path, report: Report
) -> Interpreter:
    """The part of a blueprint that holds for one machine only."""
    from ..artifacts.environments.interpreter import find_interpreter

    own = {}
    if settings.names_petals:
        own[TOKENIZER_VARIABLE] = str(petals.export_tokenizer(settings, checkpoint, report))
        # A client mostly waits, and its threads should not spin on cores that a server may need.
        own["OMP_WAIT_POLICY"] = environ.get("OMP_WAIT_POLICY", "PASSIVE")
    interpreter = find_interpreter(settings, directory, report)
    return replace(interpreter, variables=interpreter.variables | own)
