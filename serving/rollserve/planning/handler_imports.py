"""Finds what a handler imports from `djl_python` that it does not have. Both are read as source, and neither is run."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path

PACKAGE = "djl_python"
MAX_FILES = 200
NEVER_TRUE = ("TYPE_CHECKING", "typing.TYPE_CHECKING", "__name__ == '__main__'")
CATCHES_IMPORTS = {"ImportError", "ModuleNotFoundError", "Exception", "BaseException"}
ALWAYS_RUN = (ast.Module, ast.ClassDef, ast.With, ast.Try)

Import = ast.Import | ast.ImportFrom


@dataclass(frozen=True)
class MissingImport:
    origin: str  # the file and the line
    name: str
    certain: bool  # it runs when the handler is imported, and not in a function or under a condition

    def __str__(self) -> str:
        return f"rollserve's {PACKAGE} does not have {self.name}"


def _module_file(base: Path, name: str) -> Path | None:
    stem = base.joinpath(*name.split("."))
    files = (stem / "__init__.py", Path(f"{stem}.py")) if name else (base / "__init__.py",)
    return next((file for file in files if file.is_file()), None)


def _our_file(module: str) -> Path | None:
    spec = find_spec(PACKAGE)  # A top-level package is found without being imported.
    return _module_file(Path(spec.origin).parents[1], module) if spec and spec.origin else None


@cache
def _names_in(file: Path) -> frozenset[str]:
    names: set[str] = set()
    for node in ast.parse(file.read_bytes()).body:
        if isinstance(node, Import):
            names.update(alias.asname or alias.name for alias in node.names)
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            names.add(node.name)
        elif isinstance(node, ast.Assign):
            names.update(map(ast.unparse, node.targets))
    return frozenset(names)


def _missing_names(node: Import) -> Iterator[str]:
    if isinstance(node, ast.Import):
        modules = (alias.name for alias in node.names if alias.name.partition(".")[0] == PACKAGE)
        yield from (module for module in modules if not _our_file(module))
    elif node.module and not node.level and node.module.partition(".")[0] == PACKAGE:
        if not (file := _our_file(node.module)):
            yield node.module
            return
        names = (f"{node.module}.{alias.name}" for alias in node.names if alias.name not in {"*", *_names_in(file)})
        yield from (name for name in names if not _our_file(name))


def _forgives(node: ast.AST) -> bool:
    """Whether an import that fails in its body is caught."""
    if isinstance(node, ast.Try):
        caught = [handler.type or ast.Name("BaseException") for handler in node.handlers]
    elif isinstance(node, ast.With):  # contextlib.suppress
        caught = [item.context_expr for item in node.items]
    else:
        return False
    return any(isinstance(name, ast.Name) and name.id in CATCHES_IMPORTS for one in caught for name in ast.walk(one))


def _imports(node: ast.AST, certain: bool) -> Iterator[tuple[Import, bool]]:
    """Those that can fail the handler."""
    if isinstance(node, Import):
        yield node, certain
        return
    skips_body = _forgives(node) or (isinstance(node, ast.If) and ast.unparse(node.test) in NEVER_TRUE)
    skipped = getattr(node, "body", ()) if skips_body else ()
    for child in ast.iter_child_nodes(node):
        # An `except` holds the alternative to an import that may well succeed.
        if child not in skipped and not isinstance(child, ast.expr | ast.ExceptHandler):
            yield from _imports(child, certain and isinstance(node, ALWAYS_RUN))


def _local_files(node: Import, file: Path, directory: Path) -> Iterator[Path]:
    bases, modules = {directory, file.parent}, [alias.name for alias in node.names]
    if isinstance(node, ast.ImportFrom):
        modules = [f"{node.module}.{name}" if node.module else name for name in modules]
        bases = set(file.absolute().parents[node.level - 1 : node.level]) if node.level else bases
    for parts in (module.split(".") for module in modules):
        for name in (".".join(parts[:length]) for length in range(1, len(parts) + 1)):
            yield from filter(None, (_module_file(base, name) for base in bases))


def missing_imports(entry: Path, directory: Path) -> list[MissingImport]:
    """In the entry point, and in the modules beside it that it imports."""
    if (directory / PACKAGE).is_dir():  # The handler brings its own copy, which comes first on the path.
        return []
    found: dict[tuple[str, str], MissingImport] = {}
    waiting, seen = [(entry, True)], set[tuple[Path, bool]]()
    while waiting and len(seen) < MAX_FILES:
        file, certain = item = waiting.pop()
        if item in seen:
            continue
        seen.add(item)
        try:
            tree = ast.parse(file.read_bytes())
        except (OSError, SyntaxError, ValueError):
            continue  # It may be written for another Python; if not, the load reports it.
        for node, runs in _imports(tree, certain):
            waiting += [(other, runs) for other in _local_files(node, file, directory)]
            for name in _missing_names(node):
                if runs or (f"{file}:{node.lineno}", name) not in found:
                    found[f"{file}:{node.lineno}", name] = MissingImport(f"{file}:{node.lineno}", name, runs)
    return list(found.values())
