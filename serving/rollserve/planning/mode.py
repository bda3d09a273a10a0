"""How a model answers: by the engine's rolling batch, by a handler, or by both. No user's code is run for it."""

from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from rollserve_engine.metadata.architectures import Config
from rollserve_engine.metadata.tasks import GENERATION_TASKS, infer_task, resolve_task, serves_retrieval

from ..artifacts.gguf_choice import models_among
from ..config.settings.entry_points import PACKAGE, TABULAR
from ..config.settings.model import ModelSettings
from .handler_code import UserCode


class Mode(StrEnum):
    ROLLING = "rolling"
    PLAIN = "plain"  # one handler call at a time, for a request or a dynamic batch
    ASYNC = "async"  # a coroutine for each request


@dataclass(frozen=True)
class HandlerPlan:
    mode: Mode = Mode.ROLLING
    code: UserCode | None = None
    task: str | None = None  # of the built-in handler
    retrieval: bool = False  # It gives embeddings, or is a cross-encoder.

    @property
    def has_own_handler(self) -> bool:
        return self.code is not None and self.code.handles

    @property
    def calls_handler(self) -> bool:
        """Requests reach the worker as they came. In rolling mode it may then hand them back for the engine."""
        return self.mode is not Mode.ROLLING or self.code is not None


def _asks_for_rolling(settings: ModelSettings) -> bool:
    return settings.rolling_batch not in (None, "disable")


def _delegates(settings: ModelSettings, code: UserCode) -> bool:
    may_roll = (
        settings.rolling_batch is None and settings.batch_size == 1 and settings.task in (None, *GENERATION_TASKS)
    )
    rolling = _asks_for_rolling(settings) or (code.needs_rolling and may_roll)
    return rolling and code.uses_service and not code.is_async


def falls_through(settings: ModelSettings) -> bool:
    """Whether a built-in handler stands behind the user's."""
    return (settings.entry_point or "").startswith(PACKAGE) and settings.entry_point not in TABULAR


def async_style(settings: ModelSettings) -> bool:
    """DJL's async mode is vLLM's engine, and is written with `rolling_batch=disable`."""
    return settings.async_mode or (settings.entry_point or "").endswith("_async_service")


def _holds_checkpoint(folder: Path) -> bool:
    return (folder / "config.json").is_file() or len(models_among(file.name for file in folder.glob("*"))) == 1


def needs_checkpoint(settings: ModelSettings, code: UserCode | None) -> bool:
    """A user's own handler finds its own weights, unless it leaves the configured model to the engine."""
    if settings.backend_class:
        return False
    if code is None or not code.handles or falls_through(settings):
        return True
    return _delegates(settings, code) and bool(settings.model_id or _holds_checkpoint(Path(code.entry).parent))


def plan_mode(
    settings: ModelSettings, code: UserCode | None, config: Config, checkpoint: Path | None = None
) -> HandlerPlan:
    """`config` is the checkpoint's config.json, or empty if that is not known."""
    if code and code.handles:
        if falls_through(settings) or _delegates(settings, code):
            return HandlerPlan(Mode.ROLLING, code)
        return HandlerPlan(Mode.ASYNC if code.is_async or settings.async_mode else Mode.PLAIN, code)
    task = resolve_task(settings.task, infer_task(config, checkpoint), config)
    plain_asked = settings.rolling_batch == "disable" or (settings.batch_size > 1 and not _asks_for_rolling(settings))
    own_back_end = settings.backend_class or settings.names_petals
    rolling = own_back_end or (task in GENERATION_TASKS and (async_style(settings) or not plain_asked))
    return HandlerPlan(Mode.ROLLING if rolling else Mode.PLAIN, code, task, serves_retrieval(task, config))
