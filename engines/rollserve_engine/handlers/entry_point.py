"""Imports a model's entry point, once, and finds the handler in it."""

import importlib
import importlib.util
import os
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from ..protocol.config import HandlerConfig
from . import service
from .djl.decorators import find_marked
from .djl.inputs import Input
from .errors import HandlerError
from .input_formatting import from_input_fn
from .model_functions import ModelFunctions

DECORATED = re.compile(rb"^@[\w.]*\b(in|out)put_formatter\b", re.MULTILINE)


@dataclass(frozen=True)
class EntryPoint:
    module: ModuleType | None
    own: Callable[[Input], Any] | None  # None: the built-in handler, with the user's formatters
    input_formatter: Callable[..., Any] | None = None
    output_formatter: Callable[..., Any] | None = None

    def function_for(self, inputs: Input) -> Callable[[Input], Any]:
        """A request names a function only where the server allows that."""
        if inputs.function_name is None:
            return self.own or service.handle
        function: Callable[[Input], Any] | None = getattr(self.module, inputs.function_name, None)
        if not callable(function):
            raise HandlerError(f"the entry point has no function {inputs.function_name[:60]!r}")
        return function


def _import(entry: str) -> ModuleType:
    if not entry.endswith(".py"):
        return importlib.import_module(entry)
    file = Path(entry)
    if str(file.parent) not in sys.path:
        sys.path.insert(1, str(file.parent))
    # Under its own name, so that its neighbours' imports of it get this same module.
    name = file.stem if file.stem not in sys.modules else f"entry_{file.stem}"
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec
    assert spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _own_handler(module: ModuleType, name: str) -> Callable[[Input], Any]:
    handler: Callable[[Input], Any] | None = getattr(module, name, None)
    if callable(handler):
        return handler
    if (functions := ModelFunctions(module)).present:
        return functions
    raise HandlerError(f"{module.__name__} has no function {name!r} (option.handler)")


def _find_formatter(module: ModuleType, directory: str, role: str) -> Callable[..., Any] | None:
    """DJL takes the decorated functions from model.py, whatever the entry point is."""
    file = Path(directory, "model.py")
    if found := find_marked(module, role):
        return found
    if not (file.is_file() and DECORATED.search(file.read_bytes())):
        return None
    for other in (module, sys.modules.get("model"), sys.modules.get("entry_model")):
        if (path := getattr(other, "__file__", None)) and file.samefile(path):
            return find_marked(other, role)
    return find_marked(_import(str(file)), role)


def load_entry_point(handling: HandlerConfig) -> EntryPoint:
    name = handling.output_formatter
    if handling.entry is None:
        if name:
            raise HandlerError(f"option.output_formatter names {name!r}, but there is no model.py")
        return EntryPoint(None, None)
    os.chdir(handling.directory)
    sys.path.insert(0, handling.directory)
    sys.dont_write_bytecode = True  # The directory is the user's.
    module = _import(handling.entry)
    reader = _find_formatter(module, handling.directory, "input_formatter")
    input_fn = None if handling.function or ModelFunctions(module).present else getattr(module, "input_fn", None)
    if not reader and callable(input_fn):
        reader = from_input_fn(input_fn)
    formatter = _find_formatter(module, handling.directory, "output_formatter")
    if name and not callable(formatter := getattr(module, name, None)):
        raise HandlerError(f"{module.__name__} has no function {name!r} (option.output_formatter)")
    return EntryPoint(module, _own_handler(module, handling.function) if handling.function else None, reader, formatter)
