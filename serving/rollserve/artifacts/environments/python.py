"""Finds a Python executable, and runs it to learn its version and its packages."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

from packaging.utils import canonicalize_name

from ...errors import LoadFailed

MIN_VERSION = (3, 11)
TIMEOUT = 60
INSPECT_SCRIPT = """
import json, os, sys, sysconfig
from importlib import metadata
found = [(path, list(metadata.distributions(path=[path]))) for path in sys.path if path]
print(json.dumps({
    "binary": os.path.realpath(sys.executable),
    "version": sys.version_info[:2],
    "abi": sysconfig.get_config_var("SOABI"),
    "sites": [os.path.abspath(path) for path, some in found if some],
    "packages": [(about["Name"], about["Version"]) for _, some in found for about in (one.metadata for one in some)],
}))
"""


@dataclass(frozen=True)
class PythonInfo:
    executable: str
    binary: str  # where the executable's links lead
    version: tuple[int, int]
    abi: str
    sites: list[str]  # the folders that hold its packages
    packages: dict[str, str]  # their versions


def find_executable(name: str | None, directory: Path | None) -> str:
    """A bare name is looked up on PATH, and a relative path starts at the model's directory."""
    if name is None:
        return sys.executable
    wanted = str((directory or Path.cwd()) / os.path.expanduser(name)) if os.sep in name else name
    if not (found := shutil.which(wanted)):
        raise LoadFailed(f"option.pythonExecutable: there is no program {wanted}")
    return str(Path(found).absolute())  # Not resolved: the link is what makes it a virtual environment's.


def inspect(executable: str) -> PythonInfo:
    needed = f"a working Python {'.'.join(map(str, MIN_VERSION))} or newer"
    try:
        run = subprocess.run(
            [executable, "-c", INSPECT_SCRIPT], cwd="/", stdin=subprocess.DEVNULL, capture_output=True, timeout=TIMEOUT
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        reason = error.strerror if isinstance(error, OSError) else f"it gave no answer in {TIMEOUT} s"
        raise LoadFailed(f"option.pythonExecutable: {executable} is not {needed}: {reason}") from error
    try:
        facts = json.loads(run.stdout.splitlines()[-1])
        major, minor = facts["version"]
    except (IndexError, ValueError, TypeError, KeyError):
        reason = run.stderr.decode(errors="replace").strip().rpartition("\n")[2] or "it did not answer as one"
        raise LoadFailed(f"option.pythonExecutable: {executable} is not {needed}: {reason}") from None
    if (major, minor) < MIN_VERSION:
        raise LoadFailed(f"option.pythonExecutable: {executable} is Python {major}.{minor}, but workers need {needed}")
    # Of two copies, the one that is earlier on the path counts.
    packages = {str(canonicalize_name(name)): version for name, version in reversed(facts["packages"]) if name}
    return PythonInfo(executable, facts["binary"], (major, minor), facts["abi"], facts["sites"], packages)


@dataclass(frozen=True)
class Interpreter:
    """How to start the Python that a worker runs in."""

    executable: str = sys.executable
    variables: dict[str, str] = field(default_factory=dict)
    engine: Path | None = None  # a folder with our engine packages, for an interpreter that is not ours
    from_requirements: bool = False

    def variables_with(self, others: dict[str, str]) -> dict[str, str]:
        variables = self.variables | others
        if self.engine:
            variables["PYTHONPATH"] = os.pathsep.join(filter(None, [str(self.engine), variables.get("PYTHONPATH")]))
        return variables
