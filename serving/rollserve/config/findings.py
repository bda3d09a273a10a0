"""What is wrong with a configuration, or worth knowing about it. `serve` logs these, and `check` prints them."""

import logging
import re
from collections.abc import Iterable
from dataclasses import dataclass
from enum import IntEnum


class Level(IntEnum):
    ERROR = logging.ERROR  # it cannot be served
    WARNING = logging.WARNING  # it is served, but not as written
    NOTE = logging.INFO  # it is served as meant, by other means than DJL's


@dataclass(frozen=True)
class Finding:
    level: Level
    origin: str  # a file with or without a line, a variable, or a flag
    problem: str
    fix: str | None = None

    def __str__(self) -> str:
        return f"{self.origin}: {self.problem}" + (f"; {self.fix}" if self.fix else "")

    @property
    def place(self) -> tuple[str | None, int | None]:
        """The file and the line, as far as the origin has them."""
        if match := re.fullmatch(r"(.+):(\d+)", self.origin, re.DOTALL):
            return match[1], int(match[2])
        return (self.origin if "/" in self.origin else None), None


def error(origin: str, problem: str, fix: str | None = None) -> Finding:
    return Finding(Level.ERROR, origin, problem, fix)


def warning(origin: str, problem: str, fix: str) -> Finding:
    return Finding(Level.WARNING, origin, problem, fix)


def note(origin: str, problem: str, fix: str | None = None) -> Finding:
    return Finding(Level.NOTE, origin, problem, fix)


def in_order(findings: Iterable[Finding]) -> list[Finding]:
    """The gravest first, then as they stand in the file."""
    return sorted(dict.fromkeys(findings), key=lambda f: (-f.level, f.place[0] or f.origin, f.place[1] or 0))


def has_error(findings: Iterable[Finding]) -> bool:
    return any(finding.level is Level.ERROR for finding in findings)
