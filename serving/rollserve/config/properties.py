"""Keys and values as the user wrote them, each with where it stands."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import javaproperties

from ..errors import Problem
from ..text import decode_file
from .findings import Finding, Level, error, has_error, in_order

LINE_END = re.compile(r"\r\n|\r|\n")
LARGEST_FILE = 1 << 20


class ConfigError(Problem):
    """Settings that cannot be used. The message gives each problem's place and its fix."""


def refuse_errors(findings: Sequence[Finding]) -> None:
    """The warnings come along, since a misspelt key often explains the error."""
    if has_error(findings):
        lines = [f"{f}" if f.level is Level.ERROR else f"{f.level.name.lower()}: {f}" for f in in_order(findings)]
        raise ConfigError("\n".join(lines))


@dataclass(frozen=True)
class Entry:
    key: str
    value: str
    origin: str  # a file and line, a variable, or a flag

    @property
    def in_file(self) -> bool:
        return self.origin.rpartition(":")[2].isdigit()


def parse_properties(text: str, source: str) -> tuple[list[Entry], list[Finding]]:
    if "\0" in text:
        return [], [error(f"{source}:1", "this is not a text file", "save it as UTF-8")]
    entries, findings, lines, done = [], [], LINE_END.split(text), 0
    while done < len(lines):
        try:
            for element in javaproperties.parse("\n".join(lines[done:])):
                # Java takes a line of no-break spaces for a key.
                if isinstance(element, javaproperties.KeyValue) and (element.key + element.value).strip():
                    entries.append(Entry(element.key.strip(), element.value, f"{source}:{done + 1}"))
                done += element.source.count("\n")
            break
        except javaproperties.InvalidUEscapeError:
            done += 1
            findings.append(error(f"{source}:{done}", "\\u starts no \\uXXXX escape", "write a backslash as \\\\"))
    return entries, findings


def read_properties(path: Path) -> tuple[list[Entry], list[Finding]]:
    try:
        with path.open("rb") as file:
            data = file.read(LARGEST_FILE + 1)
    except OSError as failure:
        return [], [error(str(path.absolute()), f"cannot read it: {failure.strerror}")]
    if len(data) > LARGEST_FILE:
        return [], [error(f"{path}:1", f"at over {LARGEST_FILE} bytes, this is not a file of settings")]
    return parse_properties(decode_file(data), str(path))
