"""The peers' own virtual environment."""

import os
import sys
from dataclasses import dataclass
from pathlib import Path

from benchmarks import machine
from benchmarks.workspace import Command, Workspace

_REQUIREMENTS = Path(__file__).with_name("requirements-peers.txt")


@dataclass(frozen=True)
class PeerEnvironment:
    """A virtual environment for the peers, whose pins conflict with rollserve's."""

    workspace: Workspace
    folder: Path

    @classmethod
    def prepare(cls, workspace: Workspace) -> "PeerEnvironment":
        packages = _requirements()
        # A virtual environment's scripts hold its absolute path, and llama.cpp is compiled for one kind of CPU.
        recipe = "\n".join([sys.version, str(workspace.root), machine.cpu_description(), *packages])
        folder = workspace.cached_folder("peers", recipe, lambda folder: cls(workspace, folder)._install(packages))
        return cls(workspace, folder)

    @property
    def python(self) -> Path:
        return self.program("python")

    @property
    def variables(self) -> dict[str, str]:
        return {
            "PATH": f"{self.folder / 'bin'}{os.pathsep}{os.environ.get('PATH', os.defpath)}",
            # OpenVINO's tools report usage by default. Their `opt_in_out` script reports the opt-out itself and
            # writes to the home folder; this variable does neither.
            "OPENVINO_TELEMETRY_OPTOUT": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            # The peers get the checkpoint as a local folder.
            "HF_HUB_OFFLINE": "1",
            # llama.cpp's code for images and sound takes minutes to compile, and is not used.
            "CMAKE_ARGS": "-DLLAVA_BUILD=OFF",
        }

    def program(self, name: str) -> Path:
        return self.folder / "bin" / name

    def run(self, step: str, command: Command) -> None:
        self.workspace.run(step, command, self.variables)

    def _install(self, packages: list[str]) -> None:
        pip: Command = [self.python, "-m", "pip"]
        self.run("peers-venv", [sys.executable, "-m", "venv", self.folder])
        # Alone and first, so that the resolver never tries other releases of torch, at gigabytes each.
        self.run("peers-torch", [*pip, "install", pinned("torch")])
        # A wheel from pip's cache could have been compiled for another CPU, and would be no fair peer.
        self.run("peers-install", [*pip, "install", "--no-cache-dir", "--no-binary", "llama-cpp-python", *packages])
        # Text models do not need it, and its import fails beside a CPU-only torch.
        self.run("peers-torchvision", [*pip, "uninstall", "--yes", "torchvision"])


def pinned(package: str) -> str:
    """The package's line in the requirements file, such as `torch==2.13.0`."""
    return next(line for line in _requirements() if line.startswith(f"{package}=="))


def _requirements() -> list[str]:
    return [line for line in _REQUIREMENTS.read_text().splitlines() if line and not line.startswith("#")]
