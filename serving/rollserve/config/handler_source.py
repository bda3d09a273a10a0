"""The words in a user's handler, which tell the keys that it reads from those that nobody does. Nothing is run."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from .settings.entry_points import PACKAGE

IMPORT = re.compile(r"^[ \t]*(?:from[ \t]+([\w.]+)[ \t]+)?import[ \t]+(\([^)]*\)|.*)", re.MULTILINE)
MAX_FILES = 200


@dataclass(frozen=True)
class HandlerSource:
    name: str | None = None  # none if there is no code of the user's
    text: str | None = None  # of its file and of the local modules that it imports; none if they cannot be found

    @property
    def unseen(self) -> bool:
        return self.name is not None and self.text is None

    def may_read(self, key: str) -> bool:
        return self.unseen or self.mentions(key)

    def mentions(self, word: str) -> bool:
        """A handler looks its properties up in any letter case."""
        return bool(self.text and re.search(rf"(?<!\w){re.escape(word)}(?!\w)", self.text, re.IGNORECASE))


def _module_files(name: str, base: Path) -> list[Path]:
    path = base.joinpath(*name.split("."))
    return [Path(f"{path}.py"), path / "__init__.py"]


def _imported(text: str, file: Path, directory: Path) -> Iterator[Path]:
    for package, names in IMPORT.findall(text):
        for name in (package, *(f"{package}.{name}" for name in re.findall(r"[\w.]+", names))):
            for base in {directory, file.parent}:
                yield from _module_files(name, base)


def read_handler(entry_point: str | None, directory: Path | None) -> HandlerSource:
    own = entry_point if entry_point and not entry_point.startswith(PACKAGE) else None
    if directory is None and own is None:
        return HandlerSource()
    base, name = directory or Path.cwd(), own or "model.py"
    waiting = [base / name] if name.endswith(".py") else _module_files(name, base)
    texts: dict[Path, str] = {}
    while waiting and len(texts) < MAX_FILES:
        file = waiting.pop()
        try:
            if file not in texts and file.is_file():
                texts[file] = file.read_text("utf-8", errors="replace")
                waiting += _imported(texts[file], file, base)
        except (OSError, ValueError):
            continue  # The load reports a handler that cannot be read.
    return HandlerSource(name, "\n".join(texts.values())) if texts else HandlerSource(own)
