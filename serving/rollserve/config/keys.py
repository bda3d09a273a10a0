"""The file of named keys. No finding repeats a value from it, since any of them may be a misplaced secret."""

import hashlib
import re
import tomllib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

from ..text import decode_file
from .findings import Finding, error, warning
from .settings.server import ServerSettings
from .settings.value_types import closest

LARGEST_FILE = 16 << 20
NAME = re.compile(r"\w[\w .@+-]{0,63}")


@dataclass(frozen=True)
class NamedKey:
    name: str
    digest: bytes = field(repr=False)
    prefix_group: str
    models: tuple[str, ...] = ("*",)
    max_requests: int | None = None
    tokens_per_minute: int | None = None
    min_priority: int = 0

    def allows(self, names: Iterable[str]) -> bool:
        """`names` are those of one model."""
        return any(fnmatchcase(name, glob) for name in names for glob in self.models)


class Rule(NamedTuple):
    holds: Callable[[Any], object]
    wanted: str


def _text(pattern: str, wanted: str) -> Rule:
    return Rule(lambda value: isinstance(value, str) and re.fullmatch(pattern, value), wanted)


LIMIT = Rule(lambda value: type(value) is int and 0 < value < 1 << 63, "a whole number, 1 or more, without quotes")
RULES = {
    "key": _text("[!-~]+", "a quoted text of ASCII characters, without spaces"),
    "key_sha256": _text("[0-9a-fA-F]{64}", "64 hexadecimal digits, in quotes"),
    "models": Rule(
        lambda value: isinstance(value, list) and all(isinstance(glob, str) for glob in value),
        'a list of names or globs, such as ["chat", "embed-*"]',
    ),
    "max_requests": LIMIT,
    "tokens_per_minute": LIMIT,
    "min_priority": Rule(lambda value: type(value) is int, "a whole number, without quotes"),
    "prefix_group": _text(".+", "a name in quotes"),
}


def digest_of(secret: bytes) -> bytes:
    return hashlib.sha256(secret).digest()


def read_key_file(path: Path) -> bytes | Finding:
    try:
        with path.open("rb") as file:
            data = file.read(LARGEST_FILE + 1)
    except OSError as failure:
        return error(str(path), f"cannot read api_keys_file: {failure.strerror}")
    return data if len(data) <= LARGEST_FILE else error(str(path), f"api_keys_file has over {LARGEST_FILE} bytes")


def parse_keys(data: bytes | Finding, path: Path, settings: ServerSettings) -> tuple[list[NamedKey], list[Finding]]:
    """`data` is from `read_key_file`. If a finding is an error, the keys are not to be used."""
    if isinstance(data, Finding):
        return [], [data]
    try:
        tables = tomllib.loads(decode_file(data))
    except (ValueError, RecursionError) as failure:
        return [], [_syntax_error(str(failure), path)]
    keys: list[NamedKey] = []
    findings = [] if tables else [warning(str(path), "it holds no key", 'add a table: [NAME], then key = "..."')]
    own = {"api_key": settings.api_key, "management_api_key": settings.management_api_key}
    holders = {digest_of(secret.encode()): name for name, secret in own.items() if secret}
    for number, (name, table) in enumerate(tables.items(), 1):
        if not isinstance(table, dict):
            problems = [f"entry {number} is not a table; write [NAME] above each key's fields"]
        elif not NAME.fullmatch(name):
            problems = [f"the name of table {number} may have up to 64 letters, digits, spaces and any of _.@+-"]
        elif not (problems := [f"[{name}]: {problem}" for problem in _problems(table)]):
            keys.append(key := _as_key(name, table))
            if (holder := holders.setdefault(key.digest, f"[{name}]")) != f"[{name}]":
                problems = [f"[{name}] has the same key as {holder}; give each its own"]
        findings += [error(str(path), problem) for problem in problems]
    return keys, findings


def _syntax_error(message: str, path: Path) -> Finding:
    """Without the part of the message that quotes the file."""
    line, cause = re.search(r"\(at line (\d+), column \d+\)$", message), re.split(r"[('\"]", message)[0].strip()
    fix = 'write [NAME], and below it fields such as key = "..." with straight quotes'
    return error(f"{path}:{line[1]}" if line else str(path), f"this is not valid TOML ({cause})", fix)


def _problems(table: dict[str, Any]) -> Iterator[str]:
    for number, (name, value) in enumerate(table.items(), 1):
        if name in RULES:
            if not RULES[name].holds(value):
                yield f"{name} must be {RULES[name].wanted}"
        elif isinstance(value, dict):
            yield 'it holds another table; put a name with a dot in quotes, as in ["a.b"]'
        else:
            meant = closest(name, RULES, cutoff=0.7)
            fix = f"did you mean {meant}?" if meant else f"the fields are {', '.join(RULES)}"
            yield f"its field {number} is not known; {fix}"
    if ("key" in table) == ("key_sha256" in table):
        yield "it needs either key or key_sha256"
    elif str(table.get("key_sha256")).lower() == digest_of(b"").hex():
        yield "key_sha256 is that of an empty key"


def _as_key(name: str, table: dict[str, Any]) -> NamedKey:
    digest = digest_of(table["key"].encode()) if "key" in table else bytes.fromhex(table["key_sha256"])
    limits = table.get("max_requests"), table.get("tokens_per_minute"), table.get("min_priority", 0)
    return NamedKey(name, digest, table.get("prefix_group", name), tuple(table.get("models", ["*"])), *limits)


def key_findings(home: Path, settings: ServerSettings) -> list[Finding]:
    if not settings.api_keys_file:
        return []
    path = home / settings.api_keys_file
    findings = parse_keys(read_key_file(path), path, settings)[1]
    if not (settings.api_key or settings.management_api_key):
        problem = "named keys open neither management nor /metrics, so nothing does"
        findings.append(warning(str(path), problem, "set management_api_key"))
    return findings
