"""What a model's own Python code does, as far as its syntax tells. Nothing is run."""

import ast
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path

from ..config.model import PROPERTIES
from ..config.properties import ConfigError
from ..config.settings.entry_points import PACKAGE
from ..config.settings.model import ModelSettings
from ..config.settings.value_types import closest

DEFAULT_FILE = "model.py"
SERVICES = re.compile(rb"djl_python\W.*\b(huggingface|deepspeed|tensorrt_llm|transformers_neuronx)\b")
MODEL_FUNCTIONS = {"model_fn", "predict_fn", "init_handler", "prediction_handler"}
ADAPTER_FUNCTIONS = frozenset({"register_adapter", "update_adapter", "unregister_adapter"})


@dataclass(frozen=True)
class UserCode:
    entry: str  # a file's path, or a module's name
    handles: bool  # it answers requests itself; otherwise it has only formatters for a built-in handler
    is_async: bool = False
    uses_service: bool = False  # it, or a file beside it, imports a built-in service
    adapter_functions: frozenset[str] = frozenset()  # that it is seen to have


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
        raise ConfigError(f"cannot read the handler {file}: {error.strerror}", setting="entry_point") from None
    except (SyntaxError, ValueError) as error:
        if settings.python_executable:  # It may be written for a newer Python than ours.
            return UserCode(str(file), True, uses_service=True)
        origin = f"{getattr(error, 'filename', None) or file}:{getattr(error, 'lineno', 1)}"
        raise ConfigError(str(getattr(error, "msg", error)), origin=origin) from None
    names = {name for node in nodes for name in _bound_names(node)}
    is_async = any(isinstance(node, ast.AsyncFunctionDef) and node.name == settings.handler for node in nodes)
    uses_service = any(SERVICES.search(other.read_bytes()) for other in file.parent.glob("*.py") if other.is_file())
    handles = bool(names & {settings.handler, *MODEL_FUNCTIONS})
    return UserCode(str(file), handles, is_async, uses_service, ADAPTER_FUNCTIONS & names)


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
        if not (directory and (directory / DEFAULT_FILE).is_file()):
            return None
        code = _read(directory / DEFAULT_FILE, settings)
        # Beside a built-in entry point only the file's formatters count, but in async mode its `handle` goes first.
        return code if entry is None or code.is_async else UserCode(code.entry, False)
    if entry.endswith(".py"):
        return _read(base / entry, settings)
    file = base / f"{entry.replace('.', '/')}.py"
    return _read(file, settings) if file.is_file() else UserCode(entry, True, uses_service=True)
