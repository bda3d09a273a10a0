"""The two kinds of environment: a model's requirements on top of an interpreter's packages, and Petals' own."""

import sysconfig
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

from ...errors import LoadFailed
from ..fetch import Report
from . import cache as shelf
from . import lending
from .python import Python
from .requirements import Requirements
from .steps import StepFailed, Steps
from .virtual import VirtualEnvironment

PETALS_PINS = Path(__file__).with_name("petals.txt")
NEWEST_FOR_PETALS = (3, 12)  # that numpy 1 has wheels for
# The server's very build of torch, a tokenizers that reads today's files, and the engine of structured output.
LENT_TO_PETALS = ("torch", "tokenizers", "llguidance")


def overlay(python: Python, requirements: Requirements, report: Report, timeout: float) -> Path:
    def build(folder: Path) -> None:
        environment = VirtualEnvironment(python, Steps(folder, report, timeout), requirements.wheels)
        environment.rest_on(python.sites)
        environment.install_requirements(requirements, python.packages.get("torch"))

    # The packages below are part of the key, since pip leaves out whatever they satisfy.
    recipe = [python.binary, python.abi, python.sites, python.packages, requirements.fingerprint()]
    return shelf.obtain("model", recipe, build, report)


def petals(python: Python, requirements: Requirements | None, report: Report, timeout: float) -> Path:
    if python.version > NEWEST_FOR_PETALS:
        raise LoadFailed(
            f"Petals' packages need Python 3.11 or 3.12, and {python.executable} is newer; "
            "name another with option.pythonExecutable or PYTHON_EXECUTABLE"
        )
    pins = [line for line in PETALS_PINS.read_text().splitlines() if line and not line.startswith("#")]
    versions = {name: metadata.version(name) for name in LENT_TO_PETALS}
    lent: dict[str, metadata.Distribution] = {}
    if python.abi == sysconfig.get_config_var("SOABI"):
        lent = lending.with_dependencies(LENT_TO_PETALS, {Requirement(pin).name for pin in pins})
    entries = [entry for name in sorted(lent) for entry in lending.top_level_entries(lent[name])]
    wheels = requirements.wheels if requirements else None
    own = requirements if requirements and requirements.lines else None

    def build(folder: Path) -> None:
        environment = VirtualEnvironment(python, Steps(folder, report, timeout), wheels)
        lending.link(entries, folder / "lent")
        environment.rest_on([str(folder / "lent")])
        if not lent:
            _install_torch(environment, versions["torch"])
        unlent = [] if lent else [f"{name}=={version}" for name, version in versions.items() if name != "torch"]
        environment.install("Petals", ["--no-deps", "--no-compile", "--requirement", str(PETALS_PINS), *unlent])
        _forget_needs(environment.site)
        if own:
            environment.install_requirements(own, versions["torch"])

    recipe = [python.binary, python.abi, pins, versions, list(map(str, entries)), own and own.fingerprint()]
    return shelf.obtain("petals", recipe, build, report)


def _install_torch(environment: VirtualEnvironment, version: str) -> None:
    try:
        environment.install("torch", [f"torch=={version}"])
    except StepFailed as error:
        if not (build := version.partition("+")[2]):
            raise
        raise LoadFailed(
            f"{error}\nThe server's torch is a build from PyTorch's own index; to let pip use that, set "
            f"PIP_EXTRA_INDEX_URL=https://download.pytorch.org/whl/{build}"
        ) from error


def _forget_needs(site: Path) -> None:
    """The pins override what the packages declare. A later pip would undo that, and transformers would object."""
    for file in site.glob("*.dist-info/METADATA"):
        lines = file.read_bytes().splitlines(keepends=True)
        file.write_bytes(b"".join(line for line in lines if not line.startswith(b"Requires-Dist:")))
    with (site / "transformers/dependency_versions_table.py").open("a") as table:
        table.write('deps["tokenizers"] = "tokenizers"\n')
