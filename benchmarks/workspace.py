"""The folder that keeps logs, records and what is slow to make: the peers' environment and converted models."""

import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parent.parent
Command = Sequence[str | Path]


class BenchmarkError(Exception):
    """A contender could not be set up or did not do the work asked of it, so no figure can be quoted."""


@dataclass(frozen=True)
class Workspace:
    root: Path

    def cached_folder(self, name: str, recipe: str, make: Callable[[Path], None]) -> Path:
        """Return the folder `name`, first calling `make` on it unless it was finished with this same recipe."""
        folder = self.root / name
        stamp = folder / ".finished"
        if stamp.exists() and stamp.read_text() == recipe:
            return folder
        print(f"Setting up {folder} (once; logs are in {self.root / 'logs'})", file=sys.stderr)
        # The stamp goes first and comes back last, so an interruption anywhere between leaves none.
        stamp.unlink(missing_ok=True)
        if folder.exists():
            shutil.rmtree(folder)
        folder.mkdir(parents=True)
        make(folder)
        stamp.write_text(recipe)
        return folder

    def log(self, name: str) -> Path:
        folder = self.root / "logs"
        folder.mkdir(parents=True, exist_ok=True)
        return folder / f"{name}.log"

    def run(self, step: str, command: Command, env: Mapping[str, str] | None = None) -> None:
        """Run one set-up command, keeping its output in a log named after the step."""
        log, variables = self.log(step), child_environment(env or {})
        with log.open("wb") as output:
            status = subprocess.call(
                command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, cwd=REPOSITORY, env=variables
            )
        if status != 0:
            raise BenchmarkError(f"{step} failed with status {status}. {log_tail(log)}")


def child_environment(variables: Mapping[str, str]) -> dict[str, str]:
    # The drivers import from both, and the peers' environment has neither installed.
    roots = [str(REPOSITORY), str(REPOSITORY / "serving"), os.environ.get("PYTHONPATH")]
    return {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, roots)), **variables}


def log_tail(log: Path) -> str:
    lines = log.read_text(errors="replace").splitlines()
    return "\n".join([f"The end of {log}:", *lines[-20:]])
