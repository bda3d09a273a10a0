"""Chooses a model's interpreter, and has its environment built if it needs one."""

import logging
import os
from functools import partial
from importlib import metadata
from importlib.machinery import EXTENSION_SUFFIXES
from importlib.util import find_spec
from pathlib import Path

from packaging.requirements import Requirement

from rollserve_engine.protocol.control import LoadProgress
from rollserve_engine.storage.cache import Report

from ...config.settings.model import ModelSettings
from ...errors import LoadFailed
from . import virtualenv
from .python import Interpreter, PythonInfo, find_executable, inspect
from .requirements import FILE, Requirements
from .steps import StepFailed, Steps, cached_build

log = logging.getLogger("rollserve.load")

ENGINE_PACKAGES = ("rollserve_engine", "djl_python")
PETALS_PINS = Path(__file__).with_name("petals.txt")
MAX_PYTHON_FOR_PETALS = (3, 12)  # the last that numpy 1 has wheels for
# The server's very build of torch, a tokenizers that reads today's files, and what our kernels and readers need.
SHARED_WITH_PETALS = ("torch", "llvmlite", "tokenizers", "llguidance", "gguf")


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
    specs = filter(None, map(find_spec, ENGINE_PACKAGES))
    folders = [Path(spec.origin).parent.absolute() for spec in specs if spec.origin]
    engine = cached_build("engine", list(map(str, folders)), partial(virtualenv.link_packages, folders), report)
    if settings.names_petals:
        folder = _petals_environment(python, requirements, report, settings.model_loading_timeout)
    elif listed:
        folder = _model_environment(python, listed, report, settings.model_loading_timeout)
    else:
        return Interpreter(python.executable, {"PYTHONPATH": os.environ.get("PYTHONPATH", "")}, engine)
    executable = virtualenv.executable_in(folder)
    variables = {
        "PYTHONPATH": os.pathsep.join(virtualenv.search_path(python)),
        "PATH": os.pathsep.join([str(executable.parent), *os.get_exec_path()]),
        "VIRTUAL_ENV": str(executable.parents[1]),
    }
    return Interpreter(str(executable), variables, engine, from_requirements=bool(listed))


def _model_environment(python: PythonInfo, requirements: Requirements, report: Report, timeout: float) -> Path:
    """The model's requirements, on top of the interpreter's own packages."""

    def build(folder: Path) -> None:
        environment = virtualenv.VirtualEnvironment(python, Steps(folder, report, timeout), requirements.wheels)
        environment.add_site_directories(python.sites)
        environment.install_requirements(requirements, python.packages.get("torch"))

    # The interpreter's packages are part of the key, since pip leaves out whatever they satisfy.
    key = [python.binary, python.abi, python.sites, sorted(python.packages.items()), requirements.fingerprint()]
    return cached_build("model", key, build, report)


def _petals_environment(python: PythonInfo, requirements: Requirements | None, report: Report, timeout: float) -> Path:
    """Petals needs old versions of transformers and numpy, so it sees only a few of the server's packages."""
    if python.version > MAX_PYTHON_FOR_PETALS:
        raise LoadFailed(
            f"Petals' packages need Python 3.11 or 3.12, and {python.executable} is newer; "
            "name another with option.pythonExecutable or PYTHON_EXECUTABLE"
        )
    pins = [line for line in PETALS_PINS.read_text().splitlines() if line and not line.startswith("#")]
    versions = {name: metadata.version(name) for name in SHARED_WITH_PETALS}
    linked: dict[str, metadata.Distribution] = {}
    # Not from sysconfig, which in Python 3.11 answers None while another load's thread is first reading it.
    if f".{python.abi}.so" in EXTENSION_SUFFIXES:
        linked = virtualenv.with_dependencies(SHARED_WITH_PETALS, {Requirement(pin).name for pin in pins})
    entries = [entry for name in sorted(linked) for entry in virtualenv.top_level_entries(linked[name])]
    wheels = requirements.wheels if requirements else None
    own = requirements if requirements and requirements.lines else None

    def build(folder: Path) -> None:
        environment = virtualenv.VirtualEnvironment(python, Steps(folder, report, timeout), wheels)
        virtualenv.link_packages(entries, folder / "linked")
        environment.add_site_directories([str(folder / "linked")])
        if not linked:
            _install_torch(environment, versions["torch"])
        others = [] if linked else [f"{name}=={version}" for name, version in versions.items() if name != "torch"]
        environment.install("Petals", ["--no-deps", "--no-compile", "--requirement", str(PETALS_PINS), *others])
        _drop_declared_requirements(environment.site)
        if own:
            environment.install_requirements(own, versions["torch"])

    key = [python.binary, python.abi, pins, versions, list(map(str, entries)), own and own.fingerprint()]
    return cached_build("petals", key, build, report)


def _install_torch(environment: virtualenv.VirtualEnvironment, version: str) -> None:
    try:
        environment.install("torch", [f"torch=={version}"])
    except StepFailed as error:
        if not (build := version.partition("+")[2]):
            raise
        raise LoadFailed(
            f"{error}\nThe server's torch is a build from PyTorch's own index; to let pip use that, set "
            f"PIP_EXTRA_INDEX_URL=https://download.pytorch.org/whl/{build}"
        ) from error


def _drop_declared_requirements(site: Path) -> None:
    """Our pins conflict with them, so a later pip would undo the pins, and transformers would refuse to import."""
    for file in site.glob("*.dist-info/METADATA"):
        lines = file.read_bytes().splitlines(keepends=True)
        file.write_bytes(b"".join(line for line in lines if not line.startswith(b"Requires-Dist:")))
    with (site / "transformers/dependency_versions_table.py").open("a") as table:
        table.write('deps["tokenizers"] = "tokenizers"\n')
