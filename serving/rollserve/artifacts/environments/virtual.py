"""A virtual environment while it is being filled."""

import logging
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from .python import Python
from .requirements import FILE, Requirements
from .steps import StepFailed, Steps

log = logging.getLogger("rollserve.load")

# These would send the packages somewhere else.
REDIRECTIONS = ("PIP_TARGET", "PIP_PREFIX", "PIP_ROOT", "PIP_USER")


def executable_in(folder: Path) -> Path:
    return folder / "venv/bin/python"


def search_path(python: Python) -> list[str]:
    """PYTHONPATH without its folders of installed packages, which would hide an environment's own."""
    entries = [os.path.abspath(entry) for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry]
    return [entry for entry in entries if entry not in python.sites]


class VirtualEnvironment:
    def __init__(self, python: Python, steps: Steps, wheels: Path | None) -> None:
        self._steps, self._wheels = steps, wheels
        self._variables = {name: value for name, value in os.environ.items() if name not in REDIRECTIONS}
        self._variables["PYTHONPATH"] = os.pathsep.join(search_path(python))
        root = executable_in(steps.folder).parents[1]
        # The server's pip fills it: installing one would take seconds, and Debian's Python cannot.
        command = [python.executable, "-m", "venv", "--without-pip", str(root)]
        steps.run("creating an environment", command, self._variables)
        self.site = next(root.glob("lib/*/site-packages"))

    def rest_on(self, sites: Sequence[str]) -> None:
        """Their packages come after its own. pip counts them as installed, and never changes them."""
        lines = "".join(f"import site; site.addsitedir({site!a})\n" for site in sites)
        (self.site / "rollserve.pth").write_text(lines)

    def install(self, what: str, arguments: Sequence[str], cwd: Path | None = None) -> None:
        pip = [sys.executable, "-P", "-m", "pip", "--python", str(executable_in(self._steps.folder)), "install"]
        pip += ["--no-input", "--no-user", "--disable-pip-version-check", "--no-warn-script-location", *arguments]
        if self._wheels:
            pip += ["--find-links", self._wheels.as_uri()]
            try:  # With no network, pip would spend minutes on the index before it took the wheels.
                self._steps.run(f"installing {what} from its wheels", [*pip, "--no-index"], self._variables, cwd)
                return
            except StepFailed as error:
                log.info("%s is not enough, so the index is asked too: %s", self._wheels, str(error).splitlines()[-1])
        self._steps.run(f"installing {what}", pip, self._variables, cwd)

    def install_requirements(self, requirements: Requirements, torch: str | None) -> None:
        """`torch` is the version that is there. A package that wanted another would bring gigabytes of CUDA."""
        arguments = ["--requirement", FILE]
        if torch and not requirements.names("torch"):
            constraints = self._steps.folder / "torch.txt"
            constraints.write_text(f"torch=={torch}\n")
            arguments += ["--constraint", str(constraints)]
        self.install(FILE, arguments, requirements.stage(self._steps.folder / "source"))
