"""Fetches what a plan calls for: the checkpoint, a draft model, and the workers' Python environment."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from os import environ
from pathlib import Path

from rollserve_engine.metadata.architectures import Config, unsupported_reason
from rollserve_engine.metadata.petals import TOKENIZER_VARIABLE
from rollserve_engine.storage.cache import Report, cache_directory, sizes_in

from ..artifacts.checkpoint import ConfigCheck
from ..artifacts.downloads import Downloads, use_downloads
from ..artifacts.fetch import Files, fetch, fetch_for_handler, preview, retrieve
from ..artifacts.locations import Source, is_archive, scheme_of
from ..config.model import load_model_config
from ..config.server import ServerConfig
from ..config.settings.model import ModelSettings
from ..errors import LoadFailed
from . import checkpoint, petals, secure_mode
from .handler_code import UserCode
from .memory import MemoryEstimate, unknown_weights
from .mode import HandlerPlan, Mode, needs_checkpoint
from .spec import ModelSpec
from .weights import StoredWeights

MEMORY_PER_FILE_BYTE = 1.2  # DJL's rule


def downloads_of(server: ServerConfig) -> Downloads:
    folder = server.settings.download_dir
    place = server.home / folder if folder else cache_directory("downloads")
    return Downloads(place, server.settings.max_unpacked_size_mb, server.settings.offline)


def fetch_directory(source: Source, server: ServerConfig, report: Report) -> Path | None:
    """For a command that runs without a server. Sets where this thread's downloads go."""
    use_downloads(downloads_of(server))
    if source.packed is None:
        return source.directory
    return retrieve(source.packed, load_model_config(None, (), environ, server.model_defaults).settings, report)


def fetch_checkpoint(
    settings: ModelSettings, directory: Path | None, code: UserCode | None, report: Report, check: ConfigCheck
) -> Files:
    if settings.names_petals:
        return petals.fetch_blocks(settings, directory, report, check)
    if needs_checkpoint(settings, code):
        return fetch(settings, directory, report, check)
    return fetch_for_handler(settings, directory, report)


def complete(spec: ModelSpec, server: ServerConfig, report: Report) -> ModelSpec:
    """Adds all that follows once the checkpoint is here."""
    settings, memory = spec.settings, spec.memory
    if settings.names_petals:
        settings = replace(settings, dht_prefix=petals.prefix_of(settings, spec.directory, spec.config))
    # A handler is told where a local archive's contents are. For a URL the worker does that, as nodes differ.
    if settings.model_id and not scheme_of(settings.model_id) and is_archive(settings.model_id):
        settings = replace(settings, given=settings.given | {"model_id": str(spec.adapter or spec.path)})
    # SageMaker unloads a model only after a 507, so a handler's own weights must count too.
    if server.settings.sagemaker_multi_model and spec.directory and memory == MemoryEstimate():
        memory = unknown_weights(int(sum(sizes_in(spec.path).values()) * MEMORY_PER_FILE_BYTE))
    return with_local_parts(replace(spec, settings=settings, memory=memory), report)


def with_local_parts(spec: ModelSpec, report: Report) -> ModelSpec:
    """Adds what each machine must get for itself: the interpreter, and the draft model."""
    from ..artifacts.environments.interpreter import find_interpreter

    _check_fetched(spec)
    settings, variables = spec.settings, {}
    if settings.names_petals:
        variables[TOKENIZER_VARIABLE] = str(petals.export(settings, spec.path, report))
        # A client mostly waits, and its threads should not spin on cores that a server may need.
        variables["OMP_WAIT_POLICY"] = environ.get("OMP_WAIT_POLICY", "PASSIVE")
    interpreter = find_interpreter(settings, spec.directory, report)
    spec = replace(spec, interpreter=replace(interpreter, variables=interpreter.variables | variables))
    if not uses_draft_model(settings, spec.plan):
        return spec
    with _draft_settings(settings) as draft:
        files = fetch(draft, spec.directory, report, _check_draft_config)
        weights = checkpoint.check_files(files, draft, HandlerPlan())
    if spec.secure_mode:
        secure_mode.enforce(secure_mode.check_checkpoint(spec.secure_mode, files.path))
    return replace(spec, draft=files.path, memory=replace(spec.memory, draft=weights))


def _check_fetched(spec: ModelSpec) -> None:
    """On every machine, before it builds or runs anything from its own copy of the files."""
    if mode := spec.secure_mode:
        secure_mode.enforce(
            [
                *secure_mode.check_code(mode, spec.directory),
                *secure_mode.check_checkpoint(mode, spec.path),
                *secure_mode.check_checkpoint(mode, spec.adapter),
                *(secure_mode.check_adapter(mode, spec.adapter) if spec.adapter else ()),
            ]
        )


def uses_draft_model(settings: ModelSettings, plan: HandlerPlan) -> bool:
    runs_here = plan.mode is Mode.ROLLING and not (settings.names_petals or settings.backend_class)
    return runs_here and bool(settings.speculative_draft_model) and settings.speculative_length != 0


def check_draft_model(settings: ModelSettings, directory: Path | None) -> StoredWeights:
    """As far as its files are on disk."""
    with _draft_settings(settings) as draft:
        if (seen := preview(draft, directory)).problem:
            raise seen.problem
        _check_draft_config(seen.config or {})
        return checkpoint.check_files(seen.files, draft, HandlerPlan()) if seen.files else StoredWeights()


@contextmanager
def _draft_settings(settings: ModelSettings) -> Iterator[ModelSettings]:
    """A draft model is found as the main one is, but its errors name its own key."""
    try:
        yield replace(settings, model_id=settings.speculative_draft_model, revision=None)
    except LoadFailed as error:
        problem = error.problem.removeprefix("option.model_id: ")
        raise LoadFailed(f"option.speculative_draft_model: {problem}", error.fix) from error


def _check_draft_config(config: Config) -> None:
    if reason := unsupported_reason(config):
        raise LoadFailed(reason)
