"""What can be said about a model's settings only once its mode is known."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from rollserve_engine.metadata.tasks import GENERATION_TASKS

from ..artifacts import adapters as adapter_files
from ..config.diagnostics import as_written
from ..config.findings import Finding, error, in_order, note, warning
from ..config.model import ModelConfig
from ..config.settings.entry_points import PACKAGE
from ..config.settings.model import ModelSettings
from ..config.settings.table import Scope, bare, rows
from .mode import HandlerPlan, Mode

FORMATTER_NAMES = ("input_formatter", "output_formatter", "input_fn", "output_fn")


def diagnose(config: ModelConfig, plan: HandlerPlan, directory: Path | None, checkpoint: Path | None) -> list[Finding]:
    rules = (_other_modes, _batching, _streaming, _unused_code, _imports, partial(_adapters, directory, checkpoint))
    return in_order(finding for rule in rules for finding in rule(config, plan))


def _why(config: ModelConfig, plan: HandlerPlan) -> str:
    """The cause of a mode other than rolling."""
    if plan.has_own_handler:
        return f"{config.handler.name} answers the requests"
    if plan.task not in GENERATION_TASKS:
        return f"the task is {plan.task}"
    return "option.rolling_batch=disable" if config.settings.rolling_batch else "batch_size is above 1"


def _other_modes(config: ModelConfig, plan: HandlerPlan) -> Iterator[Finding]:
    unread = {Mode.ROLLING: {Scope.PLAIN}, Mode.PLAIN: {Scope.ROLLING}, Mode.ASYNC: {Scope.ROLLING, Scope.PLAIN}}
    for name, entry in config.sources.items():
        scope = rows(ModelSettings)[name].scope
        if name in config.inherited or config.handler.may_read(bare(entry.key)):
            continue
        if scope is Scope.EMBEDDING and plan.task not in (None, "text-embedding", "feature-extraction"):
            yield warning(entry.origin, f"{entry.key} has no effect: the task is {plan.task}", "remove it")
        elif scope in unread[plan.mode] and (plan.mode, name) != (Mode.ASYNC, "max_rolling_batch_size"):
            cause = "" if plan.mode is Mode.ROLLING else f", since {_why(config, plan)}"
            problem = f"{entry.key} has no effect: it is for {scope}, and this model runs in {plan.mode} mode{cause}"
            yield warning(entry.origin, problem, "remove it")


def _batching(config: ModelConfig, plan: HandlerPlan) -> Iterator[Finding]:
    settings, sources = config.settings, config.sources
    if settings.batch_size > 1:
        entry = sources["batch_size"]
        if plan.mode is not Mode.PLAIN and "batch_size" not in config.inherited:
            fix = "use option.max_rolling_batch_size" if plan.mode is Mode.ROLLING else "remove it"
            yield warning(entry.origin, f"{entry.key} has no effect: this model runs in {plan.mode} mode", fix)
        elif plan.mode is Mode.PLAIN and plan.task in GENERATION_TASKS and not settings.rolling_batch:
            problem = f"{as_written(entry)} selects plain mode, as under DJL"
            yield note(entry.origin, problem, "for the rolling batcher and its replies, set option.rolling_batch=auto")
    elif plan.mode is Mode.PLAIN and "max_batch_delay" in sources.keys() - config.inherited:
        entry = sources["max_batch_delay"]
        yield warning(entry.origin, f"{entry.key} has no effect while batch_size is 1", "raise batch_size")
    asked = settings.rolling_batch not in (None, "disable") and (
        settings.rolling_batch != "auto" or plan.has_own_handler
    )
    if plan.mode is not Mode.ROLLING and asked and not config.handler.mentions("rolling_batch"):
        entry = sources["rolling_batch"]
        yield warning(entry.origin, f"{as_written(entry)} has no effect: {_why(config, plan)}", "remove it")
    if plan.mode is Mode.ROLLING and settings.rolling_batch == "disable":
        entry = sources["rolling_batch"]
        if settings.backend_class or settings.names_petals:
            yield warning(
                entry.origin, f"{as_written(entry)} has no effect: this back end has no plain mode", "remove it"
            )
        else:
            yield note(
                entry.origin, f"{as_written(entry)} with async mode is served by rollserve's own rolling batcher"
            )
    if plan.mode is Mode.PLAIN and settings.async_mode:
        entry = sources["async_mode"]
        yield note(entry.origin, f"{as_written(entry)} is served in plain mode, since {_why(config, plan)}")


def _streaming(config: ModelConfig, plan: HandlerPlan) -> Iterator[Finding]:
    settings = config.settings
    if not settings.enable_streaming:
        return
    entry = config.sources["enable_streaming"]
    if plan.mode is Mode.ROLLING:
        if settings.output_formatter is None:
            problem = f"{as_written(entry)} streams jsonlines, unless a request asks otherwise"
            # Beside rolling_batch, DJL ignored it: clients may count on that.
            yield (warning if settings.rolling_batch else note)(
                entry.origin, problem, "for one JSON document, set option.output_formatter=json"
            )
        elif settings.output_formatter != "json":
            problem = f"{as_written(entry)} has no effect: option.output_formatter={settings.output_formatter} decides"
            yield warning(entry.origin, problem, "remove it")
    elif plan.has_own_handler:
        if config.handler.text and not any(map(config.handler.mentions, ("enable_streaming", "HuggingFaceService"))):
            problem = f"{entry.key} has no effect: {config.handler.name} answers the requests, and does not mention it"
            yield warning(entry.origin, problem, "stream with Output.add_stream_content, or remove it")
    elif plan.task not in GENERATION_TASKS:
        yield warning(entry.origin, f"{entry.key} has no effect: the task is {plan.task}", "remove it")
    elif settings.batch_size > 1:
        problem = (
            f"{as_written(entry)} cannot go with batch_size={settings.batch_size}: a dynamic batch does not stream"
        )
        yield error(entry.origin, problem, "set option.rolling_batch=auto, which batches and streams, or batch_size=1")


def _adapters(
    directory: Path | None, checkpoint: Path | None, config: ModelConfig, plan: HandlerPlan
) -> Iterator[Finding]:
    settings, sources = config.settings, config.sources
    try:
        folders = adapter_files.startup_adapters(directory, checkpoint)
    except OSError:  # The load reports that, if it wants them.
        folders = []
    if not settings.enable_lora:
        for name in {"max_cpu_loras", "max_lora_rank"} & sources.keys() if plan.mode is Mode.ROLLING else ():
            yield warning(sources[name].origin, f"{sources[name].key} has no effect", "set option.enable_lora=true")
        if folders and not config.handler.may_read(adapter_files.FOLDER):
            yield warning(
                str(folders[0].parent.absolute()), "these adapters are not served", "set option.enable_lora=true"
            )
        return
    entry = sources["enable_lora"]
    if plan.mode is not Mode.ROLLING:
        if not plan.has_own_handler:
            problem = f"{entry.key} IS NOT APPLIED: adapters need a rolling batch, and {_why(config, plan)}"
            yield warning(entry.origin, problem, "serve each adapter as a model of its own, as option.model_id")
        return
    if settings.names_petals:
        problem = f"{entry.key} IS NOT APPLIED: Petals cannot apply adapters, so each will be refused"
        yield (error if folders else warning)(entry.origin, problem, "remove it")
    for folder in folders:
        if reason := adapter_files.adapter_unsupported_reason(folder, settings, directory):
            yield error(str(folder.absolute()), str(adapter_files.AdapterRefused(folder.name, reason)))
    if folders:
        yield note(str(folders[0].parent.absolute()), f"adapters: {', '.join(folder.name for folder in folders)}")


def _imports(config: ModelConfig, plan: HandlerPlan) -> Iterator[Finding]:
    for missing in plan.code.doubtful_imports if plan.code else ():
        yield warning(missing.origin, f"{missing}, so this import fails if it is reached", "do without it")


def _unused_code(config: ModelConfig, plan: HandlerPlan) -> Iterator[Finding]:
    settings, handler = config.settings, config.handler
    if plan.code is None:
        if settings.handler != ModelSettings.handler:
            entry = config.sources["handler"]
            yield warning(entry.origin, f"{entry.key} has no effect: there is no model.py", "add one, or remove it")
    elif plan.mode is not Mode.ROLLING and not plan.has_own_handler and handler.mentions("@output_formatter"):
        problem = f"its output formatter is for rolling mode, and is never called, since {_why(config, plan)}"
        yield warning(str(Path(plan.code.entry).absolute()), problem, "shape the reply in a `handle` of your own")
    elif plan.mode is not Mode.ROLLING and plan.code.uses_service and handler.mentions("@output_formatter"):
        problem = f"the built-in service calls an output formatter in rolling mode only, and this is {plan.mode} mode"
        yield warning(
            str(Path(plan.code.entry).absolute()), problem, "set option.rolling_batch=auto, or call it yourself"
        )
    elif not plan.code.handles and handler.mentions("def output_fn"):
        problem = (
            "its output_fn IS NEVER CALLED: that needs a model_fn or a predict_fn, and the built-in handler answers"
        )
        yield warning(str(Path(plan.code.entry).absolute()), problem, "write an @output_formatter, or a `handle`")
    elif not plan.code.handles:
        file = str(Path(plan.code.entry).absolute())
        if (settings.entry_point or "").startswith(PACKAGE) and handler.mentions(f"def {settings.handler}"):
            entry = config.sources["entry_point"]
            problem = f"{settings.handler}() in {handler.name} is never called: {as_written(entry)} answers instead"
            yield warning(entry.origin, problem, "remove this key to have it called")
        elif not any(map(handler.mentions, (*FORMATTER_NAMES, settings.output_formatter or FORMATTER_NAMES[0]))):
            problem = f"there is no function {settings.handler!r} and no formatter, so the built-in handler answers"
            yield warning(file, problem, "define it, or name yours with option.handler")
