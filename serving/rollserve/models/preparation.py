"""All that a model needs before a worker can start."""

from pathlib import Path

from rollserve_engine.capabilities.architectures import Config, refusal
from rollserve_engine.capabilities.tasks import task_refusal

from ..config.model_settings import ModelSettings
from ..errors import LoadFailed
from ..workers.blueprint import Blueprint
from ..workers.mode import Mode, UserCode, find_code, needs_checkpoint, plan_mode
from .artifacts import Report, fetch, fetch_for_handler


def objection(settings: ModelSettings, code: UserCode | None, config: Config) -> str | None:
    """Why a checkpoint with this config.json cannot be served under these settings, if that is so."""
    plan = plan_mode(settings, code, config)
    return refusal(config) if plan.mode is Mode.ROLLING else task_refusal(plan.task, config)


def prepare(name: str, settings: ModelSettings, directory: Path | None, report: Report) -> Blueprint:
    """Blocks while it downloads. Raises LoadFailed or ConfigError."""
    code = find_code(settings, directory)

    def judge(config: Config) -> None:
        if reason := objection(settings, code, config):
            raise LoadFailed(reason)

    if needs_checkpoint(settings, code):
        files = fetch(settings, directory, report, judge)
    else:
        files = fetch_for_handler(settings, directory, report)
    return Blueprint(name, settings, directory, *files, plan=plan_mode(settings, code, files.config))
