"""A model's requirements.txt, with the local files that it names and the wheels that lie beside it."""

import os
import re
import shlex
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, field
from fnmatch import fnmatch
from pathlib import Path
from urllib.parse import unquote

from rollserve_engine.storage.cache import file_digest

from ...text import decode_file

FILE, WHEELS = "requirements.txt", "requirements"
COMMENT = re.compile(r"(^|\s)#.*")
INCLUDES = ("-r", "--requirement", "-c", "--constraint")
OPTION = re.compile(r"(-[rcfe]|--requirement|--constraint|--find-links|--editable)[\s=]*(.*)")
ARCHIVES = (".whl", ".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
# Neither hashed nor copied. A requirement may be `.`, the model's whole directory, with its weights.
NOT_SOURCE = ("__pycache__", ".git", ".venv", "*.safetensors", "pytorch_model*.bin", "serving.properties")


def _lines(file: Path) -> list[str]:
    text = os.path.expandvars(decode_file(file.read_bytes()))
    return [line for raw in re.sub(r"\\\r?\n", "", text).splitlines() if (line := COMMENT.sub("", raw).strip())]


def _path_in(line: str) -> str | None:
    """What pip may take for a path."""
    if option := OPTION.fullmatch(line):
        try:
            line = shlex.split(option[2])[0]
        except (ValueError, IndexError):  # pip will say what is wrong with it.
            return None
    text = re.split(r"\s*;|\s+--", line)[0]
    if url := re.search(r"file:(?://(?:localhost)?)?([^#]*)", text):
        return unquote(url[1])
    text = re.sub(r"\[[^\]]*\]$", "", text)
    return text if option or "/" in text or text.startswith(".") or text.endswith(ARCHIVES) else None


def _files_under(path: Path) -> Iterator[Path]:
    if path.is_file():
        yield path
    for folder, folders, names in os.walk(path):
        folders[:] = sorted(filter(_is_source, folders))
        yield from filter(Path.is_file, (Path(folder, name) for name in sorted(names) if _is_source(name)))


def _is_source(name: str) -> bool:
    return not any(fnmatch(name, pattern) for pattern in NOT_SOURCE)


@dataclass
class Requirements:
    directory: Path
    lines: list[str] = field(default_factory=list)  # with those of the files that it includes
    paths: list[Path] = field(default_factory=list)  # all that pip will read

    @classmethod
    def of(cls, directory: Path) -> "Requirements":
        found = cls(Path(os.path.abspath(directory)))
        if (found.directory / FILE).is_file():
            found._read(found.directory / FILE)
        if found.wheels:
            found.paths.append(found.wheels)
        return found

    @property
    def wheels(self) -> Path | None:
        return self.directory / WHEELS if (self.directory / WHEELS).is_dir() else None

    def names(self, package: str) -> bool:
        return any(re.match(rf"(.*/)?{package}(-\d|\s|[\[<>=!~;@]|$)", line, re.IGNORECASE) for line in self.lines)

    def _read(self, file: Path) -> None:
        self.paths.append(file)
        for line in _lines(file):
            self.lines.append(line)
            name = _path_in(line)
            for base in (file.parent, self.directory) if name else ():
                path = Path(os.path.normpath(os.path.join(base, name or "")))
                if path in self.paths or not os.path.exists(path):
                    continue
                if line.startswith(INCLUDES) and path.is_file():
                    self._read(path)
                else:
                    self.paths.append(path)

    def _files(self) -> Iterator[Path]:
        return (file for path in self.paths for file in _files_under(path))

    def fingerprint(self) -> list[str]:
        """The same for the same content, wherever the model lies."""
        return self.lines + [f"{os.path.relpath(file, self.directory)} {file_digest(file)}" for file in self._files()]

    def stage(self, root: Path) -> Path:
        """Copies it all under `root`, since pip builds a local project in place. Returns the model directory's copy."""
        for file in self._files():
            copy = root / file.relative_to(file.anchor)
            copy.parent.mkdir(parents=True, exist_ok=True)
            if not copy.exists():
                (os.symlink if file.name.endswith(ARCHIVES) else shutil.copyfile)(file, copy)
        home = root / self.directory.relative_to(self.directory.anchor)
        home.mkdir(parents=True, exist_ok=True)
        return home
