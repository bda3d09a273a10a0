"""Chooses a model's interpreter, and has its environment built if it needs one."""

import logging
import os
from functools import partial
from pathlib import Path

from rollserve_engine.protocol.control import LoadProgress

from ...config.settings.model import ModelSettings
from ..fetch import Report
from . import cache as shelf
from . import lending, recipes
from .python import Interpreter, find_executable, inspect
from .requirements import FILE, Requirements
from .virtual import executable_in, search_path

log = logging.getLogger("rollserve.load")


def find_interpreter(settings: ModelSettings, directory: Path | None, report: Report) -> Interpreter:
    """Blocks while it builds. Raises LoadFailed."""
    requirements = Requirements.of(directory) if directory else None
    listed = requirements if requirements and requirements.lines else None
    if requirements and requirements.wheels and not (listed or settings.names_petals):
        log.warning("%s is not used: only what a %s beside it names is installed", requirements.wheels, FILE)
    if not (listed or settings.names_petals or settings.python_executable):
        return Interpreter()

    report(LoadProgress("looking for its environment"))
    python = inspect(find_executable(settings.python_executable, directory))
    folders = lending.engine_folders()
    engine = shelf.obtain("engine", list(map(str, folders)), partial(lending.link, folders), report)
    if settings.names_petals:
        folder = recipes.petals(python, requirements, report, settings.model_loading_timeout)
    elif listed:
        folder = recipes.overlay(python, listed, report, settings.model_loading_timeout)
    else:
        return Interpreter(python.executable, {"PYTHONPATH": os.environ.get("PYTHONPATH", "")}, engine)
    executable = executable_in(folder)
    variables = {
        "PYTHONPATH": os.pathsep.join(search_path(python)),
        "PATH": os.pathsep.join([str(executable.parent), *os.get_exec_path()]),
        "VIRTUAL_ENV": str(executable.parents[1]),
    }
    return Interpreter(str(executable), variables, engine, from_requirements=bool(listed))
