"""Creates a virtual environment and fills it: with pip, or with links to packages that the server has."""

import logging
import os
import re
import sys
from collections.abc import Collection, Iterable, Sequence
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from ...urls import hide_credentials
from ..downloads import current_downloads
from .python import PythonInfo
from .requirements import FILE, Requirements
from .steps import StepFailed, Steps

log = logging.getLogger("rollserve.load")

# These would send the packages somewhere else.
PIP_DESTINATIONS = ("PIP_TARGET", "PIP_PREFIX", "PIP_ROOT", "PIP_USER")
REMOTE_URL = re.compile(r"\b(?!file:)[a-z]+://\S+", re.IGNORECASE)
INDEX_OPTIONS = ("-i", "--index-url", "--extra-index-url")


def executable_in(folder: Path) -> Path:
    return folder / "venv/bin/python"


def search_path(python: PythonInfo) -> list[str]:
    """PYTHONPATH without its folders of installed packages, which would hide an environment's own."""
    entries = [os.path.abspath(entry) for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry]
    return [entry for entry in entries if entry not in python.sites]


class VirtualEnvironment:
    def __init__(self, python: PythonInfo, steps: Steps, wheels: Path | None) -> None:
        self._steps, self._wheels = steps, wheels
        self._variables = {name: value for name, value in os.environ.items() if name not in PIP_DESTINATIONS}
        self._variables["PYTHONPATH"] = os.pathsep.join(search_path(python))
        root = executable_in(steps.folder).parents[1]
        # The server's pip fills it: installing one would take seconds, and Debian's Python cannot.
        command = [python.executable, "-m", "venv", "--without-pip", str(root)]
        steps.run("creating an environment", command, self._variables)
        self.site = next(root.glob("lib/*/site-packages"))

    def add_site_directories(self, sites: Sequence[str]) -> None:
        """Their packages come after its own. pip counts them as installed, and never changes them."""
        lines = "".join(f"import site; site.addsitedir({site!a})\n" for site in sites)
        (self.site / "rollserve.pth").write_text(lines)

    def install(self, what: str, arguments: Sequence[str], cwd: Path | None = None) -> None:
        pip = [sys.executable, "-P", "-m", "pip", "--python", str(executable_in(self._steps.folder)), "install"]
        pip += ["--no-input", "--no-user", "--disable-pip-version-check", "--no-warn-script-location", *arguments]
        if current_downloads().offline:
            links = ["--find-links", self._wheels.as_uri()] if self._wheels else []
            self._steps.run(f"installing {what} offline", [*pip, *links, "--no-index"], self._variables, cwd)
            return
        if self._wheels:
            pip += ["--find-links", self._wheels.as_uri()]
            try:  # With no network, pip would spend minutes on the index before it took the wheels.
                self._steps.run(f"installing {what} from its wheels", [*pip, "--no-index"], self._variables, cwd)
                return
            except StepFailed as error:
                log.info("%s is not enough, so the index is asked too: %s", self._wheels, str(error).splitlines()[-1])
        self._steps.run(f"installing {what}", pip, self._variables, cwd)

    def install_requirements(self, requirements: Requirements, torch: str | None) -> None:
        """`torch` is the installed version, which is pinned: another would bring gigabytes of CUDA libraries."""
        for line in requirements.lines:  # pip follows a URL even with --no-index.
            if not line.startswith(INDEX_OPTIONS) and (url := REMOTE_URL.search(line)):
                current_downloads().check_online(hide_credentials(url[0]))
        arguments = ["--requirement", FILE]
        if torch and not requirements.names("torch"):
            constraints = self._steps.folder / "torch.txt"
            constraints.write_text(f"torch=={torch}\n")
            arguments += ["--constraint", str(constraints)]
        self.install(FILE, arguments, requirements.stage(self._steps.folder / "source"))


def with_dependencies(names: Iterable[str], without: Collection[str]) -> dict[str, metadata.Distribution]:
    """These installed packages and all that they need. The search ends at those in `without`."""
    found, seen, wanted = {}, set(), [(name, "") for name in names]
    while wanted:
        name, extra = wanted.pop()
        if name in without or (name, extra) in seen:
            continue
        seen.add((name, extra))
        try:
            found[name] = metadata.distribution(name)
        except metadata.PackageNotFoundError:  # The server does without it too.
            continue
        for need in map(Requirement, found[name].requires or ()):
            if need.marker is None or need.marker.evaluate({"extra": extra}):
                wanted += [(canonicalize_name(need.name), part) for part in ("", *need.extras)]
    return found


def top_level_entries(package: metadata.Distribution) -> list[Path]:
    # Not `package.files`, which makes an object of each of torch's many thousand files.
    listing = package.read_text("RECORD") or package.read_text("top_level.txt") or ""
    names = {line.lstrip('"').partition("/")[0].partition(",")[0] for line in listing.splitlines()}
    paths = [Path(str(package.locate_file(name))).absolute() for name in sorted(names - {"", "..", "__pycache__"})]
    return [path for path in paths if path.exists()]


def link_packages(entries: Iterable[Path], folder: Path) -> None:
    """Another interpreter with this folder on its path can import these packages of ours, and no others."""
    folder.mkdir(exist_ok=True)
    for name, entry in {entry.name: entry for entry in entries}.items():  # NVIDIA's packages share one folder.
        (folder / name).symlink_to(entry)
