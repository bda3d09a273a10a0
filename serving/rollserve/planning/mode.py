"""How a model answers: by the rolling batcher, by a handler, or by both. Decided without running the user's code."""

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from rollserve_engine.metadata.architectures import Config
from rollserve_engine.metadata.tasks import GENERATION_TASKS, infer_task

from ..config.properties import ConfigError
from ..config.settings.model import ModelSettings

DEFAULT_FILE = "model.py"
SERVICES = re.compile(rb"djl_python\W.*\b(huggingface|deepspeed|tensorrt_llm|transformers_neuronx)\b")
MODEL_FUNCTIONS = {"model_fn", "predict_fn", "init_handler", "prediction_handler"}
ADAPTER_FUNCTIONS = frozenset({"register_adapter", "update_adapter", "unregister_adapter"})


class Mode(StrEnum):
    ROLLING = "rolling"
    PLAIN = "plain"  # one handler call at a time, for a request or a dynamic batch
    ASYNC = "async"  # a coroutine for each request


@dataclass(frozen=True)
class UserCode:
    entry: str  # a file's path, or a module's name
    handles: bool  # it answers requests itself; otherwise it has only formatters for a built-in handler
    is_async: bool = False
    uses_service: bool = False  # it, or a file beside it, imports a built-in service
    adapter_functions: frozenset[str] = frozenset()  # that it is seen to have


@dataclass(frozen=True)
class HandlerPlan:
    mode: Mode = Mode.ROLLING
    code: UserCode | None = None
    task: str | None = None  # of the built-in handler

    @property
    def has_own_handler(self) -> bool:
        return self.code is not None and self.code.handles

    @property
    def invokes(self) -> bool:
        """Requests reach the worker as they came. In rolling mode it may then hand them back for the batcher."""
        return self.mode is not Mode.ROLLING or self.code is not None


def _top_level(node: ast.AST) -> Iterator[ast.AST]:
    for child in ast.iter_child_nodes(node):
        yield child
        if not isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.Lambda):
            yield from _top_level(child)


def _with_star_imports(file: Path, seen: set[Path]) -> Iterator[ast.AST]:
    seen.add(file)
    for node in _top_level(ast.parse(file.read_bytes(), file)):
        yield node
        if isinstance(node, ast.ImportFrom) and node.module and node.names[0].name == "*":
            stem = file.parent / node.module.replace(".", "/")
            for other in {stem.with_suffix(".py"), stem / "__init__.py"} - seen:
                if other.is_file():
                    yield from _with_star_imports(other, seen)


def _bound_names(node: ast.AST) -> list[str]:
    match node:
        case ast.FunctionDef() | ast.AsyncFunctionDef():
            return [node.name, *(ast.unparse(mark).rpartition(".")[2] for mark in node.decorator_list)]
        case ast.Assign() | ast.AnnAssign():
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            return [name.id for target in targets for name in ast.walk(target) if isinstance(name, ast.Name)]
        case ast.ImportFrom() if not (node.module or "").startswith("djl_python"):
            return [alias.asname or alias.name for alias in node.names]
    return []


def _read(file: Path, settings: ModelSettings) -> UserCode:
    try:
        nodes = list(_with_star_imports(file, set()))
    except OSError as error:
        raise ConfigError(f"cannot read the handler {file}: {error.strerror}") from None
    except (SyntaxError, ValueError) as error:
        if settings.python_executable:  # It may be written for a newer Python than ours.
            return UserCode(str(file), True, uses_service=True)
        raise ConfigError(
            f"{getattr(error, 'filename', None) or file}:{getattr(error, 'lineno', 1)}: {getattr(error, 'msg', error)}"
        ) from None
    names = {name for node in nodes for name in _bound_names(node)}
    is_async = any(isinstance(node, ast.AsyncFunctionDef) and node.name == settings.handler for node in nodes)
    uses_service = any(SERVICES.search(other.read_bytes()) for other in file.parent.glob("*.py") if other.is_file())
    handles = bool(names & {settings.handler, *MODEL_FUNCTIONS})
    return UserCode(str(file), handles, is_async, uses_service, ADAPTER_FUNCTIONS & names)


def find_code(settings: ModelSettings, directory: Path | None) -> UserCode | None:
    """Raises ConfigError if the entry point's file is missing or is not Python."""
    entry, base = settings.entry_point, directory or Path.cwd()
    if entry is None or entry.startswith("djl_python."):
        if not (directory and (directory / DEFAULT_FILE).is_file()):
            return None
        code = _read(directory / DEFAULT_FILE, settings)
        # Beside a built-in entry point only the file's formatters count, but in async mode its `handle` goes first.
        return code if entry is None or code.is_async else UserCode(code.entry, False)
    if entry.endswith(".py"):
        return _read(base / entry, settings)
    file = base / f"{entry.replace('.', '/')}.py"
    return _read(file, settings) if file.is_file() else UserCode(entry, True, uses_service=True)


def _asks_for_rolling(settings: ModelSettings) -> bool:
    return settings.rolling_batch not in (None, "disable")


def _delegates(settings: ModelSettings, code: UserCode) -> bool:
    return _asks_for_rolling(settings) and code.uses_service and not code.is_async


def falls_through(settings: ModelSettings) -> bool:
    """Whether a built-in handler stands behind the user's."""
    return (settings.entry_point or "").startswith("djl_python.")


def async_style(settings: ModelSettings) -> bool:
    """DJL's async mode is vLLM's batcher, and is written with `rolling_batch=disable`."""
    return settings.async_mode or (settings.entry_point or "").endswith("_async_service")


def needs_checkpoint(settings: ModelSettings, code: UserCode | None) -> bool:
    """A user's own handler finds its own weights, unless it leaves the configured model to the batcher."""
    if settings.backend_class:
        return False
    if code is None or not code.handles or falls_through(settings):
        return True
    return _delegates(settings, code) and bool(settings.model_id or Path(code.entry).with_name("config.json").is_file())


def plan_mode(
    settings: ModelSettings, code: UserCode | None, config: Config, checkpoint: Path | None = None
) -> HandlerPlan:
    """`config` is the checkpoint's config.json, or empty if that is not known."""
    if code and code.handles:
        if falls_through(settings) or _delegates(settings, code):
            return HandlerPlan(Mode.ROLLING, code)
        return HandlerPlan(Mode.ASYNC if code.is_async or settings.async_mode else Mode.PLAIN, code)
    task = settings.task or infer_task(config, checkpoint)
    plain_asked = settings.rolling_batch == "disable" or (settings.batch_size > 1 and not _asks_for_rolling(settings))
    own_back_end = settings.backend_class or settings.names_petals
    rolling = own_back_end or (task in GENERATION_TASKS and (async_style(settings) or not plain_asked))
    return HandlerPlan(Mode.ROLLING if rolling else Mode.PLAIN, code, task)
