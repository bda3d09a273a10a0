"""What a model's own Python code does, as far as its syntax tells. Nothing is run."""

import ast
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path

from ..config.model import PROPERTIES
from ..config.properties import ConfigError
from ..config.settings.entry_points import PACKAGE, TABULAR
from ..config.settings.model import ModelSettings
from ..config.settings.value_types import closest
from .handler_imports import MissingImport, missing_imports

DEFAULT_FILE = "model.py"
SERVICES = re.compile(rb"djl_python\W.*\b(huggingface|deepspeed|tensorrt_llm|transformers_neuronx)\b")
ROLLING_SERVICES = re.compile(rb"djl_python\W.*\btensorrt_llm\b")  # These have no plain mode.
MODEL_LOADERS = {"model_fn", "init_handler"}
MODEL_FUNCTIONS = {*MODEL_LOADERS, "predict_fn", "prediction_handler"}
ADAPTER_FUNCTIONS = frozenset({"register_adapter", "update_adapter", "unregister_adapter"})


@dataclass(frozen=True)
class UserCode:
    entry: str  # a file's path, or a module's name
    handles: bool  # it answers requests itself; otherwise it has only formatters for a built-in handler
    is_async: bool = False
    uses_service: bool = False  # it, or a file beside it, imports a built-in service
    adapter_functions: frozenset[str] = frozenset()  # that it is seen to have
    loads_model: bool = False  # it has a `model_fn`, or the like
    needs_rolling: bool = False  # its service has no other mode, or its output formatter would not be called
    doubtful_imports: tuple[MissingImport, ...] = ()  # They fail if they are ever reached.
    opens_sessions: bool = False  # it, or a file beside it, knows the request that opens one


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


def _is_rolling_step(node: ast.AST) -> bool:
    """In DJL's rolling protocol each call answers each request with `data`, and says whether that is its `last`."""
    if isinstance(node, ast.Dict):
        fields = {
            key.value: value for key, value in zip(node.keys, node.values, strict=True) if isinstance(key, ast.Constant)
        }
        return fields.keys() >= {"data", "last"} and ast.unparse(fields["last"]).strip("'").lower() != "true"
    return isinstance(node, ast.Constant) and node.value == "reset_rollingbatch"


def _refuse_own_rolling_batch(file: Path) -> None:
    """A worker refuses the ones that cannot be told here, when it sees their first unfinished reply."""
    nodes = list(ast.walk(ast.parse(file.read_bytes())))
    streamed = {part for node in nodes if isinstance(node, ast.Yield) for part in ast.walk(node)}
    if step := next((node for node in nodes if node not in streamed and _is_rolling_step(node)), None):
        raise ConfigError(
            "the handler runs a rolling batch of its own, which is not supported",
            "return each request's whole reply or a stream, or leave the batch to HuggingFaceService",
            origin=f"{file}:{getattr(step, 'lineno', 1)}",
        )


def _check_imports(file: Path, directory: Path) -> tuple[MissingImport, ...]:
    """Raises ConfigError for those that would fail the load, and gives the rest."""
    missing = missing_imports(file, directory)
    if certain := [one for one in missing if one.certain]:
        problem = ", or ".join([str(certain[0]), *(one.name for one in certain[1:])])
        raise ConfigError(problem, "do without it; docs/handlers.md lists what there is", origin=certain[0].origin)
    return tuple(missing)


def _read(file: Path, settings: ModelSettings, directory: Path) -> UserCode:
    try:
        nodes = list(_with_star_imports(file, set()))
    except OSError as error:
        raise ConfigError(f"cannot read the handler {file}: {error.strerror}", setting="entry_point") from None
    except (SyntaxError, ValueError) as error:
        if settings.python_executable:  # It may be written for a newer Python than ours.
            return UserCode(str(file), True, uses_service=True)
        origin = f"{getattr(error, 'filename', None) or file}:{getattr(error, 'lineno', 1)}"
        raise ConfigError(str(getattr(error, "msg", error)), origin=origin) from None
    names = {name for node in nodes for name in _bound_names(node)}
    is_async = any(isinstance(node, ast.AsyncFunctionDef) and node.name == settings.handler for node in nodes)
    sources = [other.read_bytes() for other in file.parent.glob("*.py") if other.is_file()]
    uses_service = any(map(SERVICES.search, sources))
    handles = bool(names & {settings.handler, *MODEL_FUNCTIONS})
    marks = {ast.unparse(mark) for node in nodes for mark in getattr(node, "decorator_list", ())}
    formats_output = settings.output_formatter in names or any(mark.endswith("output_formatter") for mark in marks)
    is_called = settings.handler in names and not (settings.entry_point or "").startswith(PACKAGE)
    if is_called and settings.rolling_batch not in (None, "disable") and not (is_async or uses_service):
        _refuse_own_rolling_batch(file)
    return UserCode(
        str(file),
        handles,
        is_async,
        uses_service,
        ADAPTER_FUNCTIONS & names,
        loads_model=bool(names & MODEL_LOADERS),
        needs_rolling=bool(ROLLING_SERVICES.search(file.read_bytes())) or (is_called and formats_output),
        doubtful_imports=_check_imports(file, directory),
        opens_sessions=any(b"NEW_SESSION" in source for source in sources),
    )


def check_entry_point(settings: ModelSettings, directory: Path | None) -> None:
    """Raises ConfigError if `option.entryPoint` names a file or a module that no worker would find."""
    entry, base = settings.entry_point, directory or Path.cwd()
    if entry is None or entry.startswith(PACKAGE):
        return
    if entry.endswith(".py"):
        if os.path.exists(base / entry):
            return
        problem = f"there is no {entry} in {base}"
    else:
        package = entry.partition(".")[0]  # To find a module within it, Python would import it.
        other_packages = settings.python_executable or settings.env or (base / "requirements.txt").exists()
        is_local = PathFinder.find_spec(package, [str(base)]) or (base / f"{entry}.py").is_file()
        if other_packages or is_local or (package.isidentifier() and find_spec(package)):
            return
        problem = f"there is no module {entry} in {base}, and none is installed"
    guess = closest(f"{entry.removesuffix('.py')}.py", (file.name for file in base.glob("*.py")), cutoff=0.7)
    raise ConfigError(problem, f"did you mean {guess}?" if guess else f"put it beside {PROPERTIES}")


def find_code(settings: ModelSettings, directory: Path | None) -> UserCode | None:
    """Raises ConfigError if the entry point's file is missing or is not Python."""
    entry, base = settings.entry_point, directory or Path.cwd()
    if entry is None or entry.startswith(PACKAGE):
        code = _read(base / DEFAULT_FILE, settings, base) if directory and (base / DEFAULT_FILE).is_file() else None
        if entry in TABULAR and not (code and code.loads_model):
            raise ConfigError(
                f"option.entryPoint is DJL's handler for {TABULAR[entry]}, and rollserve does not load those itself",
                f"write a {DEFAULT_FILE} whose model_fn(model_dir) returns the model",
                setting="entry_point",
            )
        # Beside a built-in entry point only the file's formatters count, but in async mode its `handle` goes first.
        if code is None or entry is None or entry in TABULAR or code.is_async:
            return code
        return replace(code, handles=False, uses_service=False, adapter_functions=frozenset())
    if entry.endswith(".py"):
        return _read(base / entry, settings, base)
    file = base / f"{entry.replace('.', '/')}.py"
    return _read(file, settings, base) if file.is_file() else UserCode(entry, True, uses_service=True)
