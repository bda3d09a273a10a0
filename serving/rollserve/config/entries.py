"""Keys and values as the user wrote them, each with where it stands."""

import codecs
import re
from dataclasses import dataclass
from pathlib import Path

import javaproperties

LINE_END = re.compile(r"\r\n|\r|\n")


class ConfigError(Exception):
    """Settings that cannot be used. The message gives each problem's place and its fix."""


@dataclass(frozen=True)
class Entry:
    key: str
    value: str
    origin: str  # a file and line, a variable, or a flag


def decode(data: bytes) -> str:
    """Java reads Latin-1, but editors write UTF-8, and Notepad and PowerShell add a mark or write UTF-16."""
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", errors="replace")
    data = data.removeprefix(codecs.BOM_UTF8)
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data.decode("latin-1")


def parse_properties(text: str, source: str) -> list[Entry]:
    if "\0" in text:
        raise ConfigError(f"{source}: this is not a text file; save it as UTF-8")
    entries, line = [], 1
    try:
        for element in javaproperties.parse(text):
            if isinstance(element, javaproperties.KeyValue):
                entries.append(Entry(element.key, element.value, f"{source}:{line}"))
            line += len(LINE_END.findall(element.source))
    except javaproperties.InvalidUEscapeError as error:
        raise ConfigError(
            f"{source}:{line}: {error.escape} is not a \\uXXXX escape; write a backslash as \\\\"
        ) from None
    return entries


def read_properties(path: Path) -> list[Entry]:
    try:
        return parse_properties(decode(path.read_bytes()), str(path))
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
