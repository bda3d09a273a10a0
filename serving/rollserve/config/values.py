"""One value, from the way that people write it to what it means."""

import os
import re
from pathlib import Path
from typing import Any

from ..urls import hide_credentials
from .findings import Finding, error, warning
from .properties import Entry
from .settings.table import Setting
from .settings.value_types import InvalidValue, ValueType

QUOTED = re.compile(r"""(?:"([^"]*)"|'([^']*)'|[\u201c\u2018](.*)[\u201d\u2019])\s*(?:#.*)?""", re.DOTALL)
ONE_WORD = re.compile(r"[\w./:@+~-]+")
# Jinja's and the shell's, and what a guide writes for "yours here".
PLACEHOLDER = re.compile(r"\{\{.*\}\}|\$\{.*\}|^\{\w+\}$|<[\w ./:-]+>|^\$[A-Za-z_]\w*$")
LONGEST_SHOWN = 200


class BadValue(Exception):
    def __init__(self, finding: Finding) -> None:
        self.finding = finding


def show_value(value: object) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        return f"{value:.12g}"
    text = ",".join(value) if type(value) is tuple else str(value)
    text = hide_credentials(text)
    return text if len(text) <= LONGEST_SHOWN else f"{text[:LONGEST_SHOWN]}..."


def strip_quotes_and_comment(value: str, kind: ValueType, directory: Path | None) -> str:
    """Without the blanks, the quotes and the comment that Java would keep."""
    text = value.strip()
    quoted = QUOTED.fullmatch(text)
    tidied = "".join(quoted.groups("")).strip() if quoted else text
    if not (quoted and kind.free_text):
        tidied = re.sub(r"(^|\s)#.*" if kind.free_text else "#.*", "", tidied, flags=re.DOTALL).strip()
    if tidied == text or (kind.verbatim and not ONE_WORD.fullmatch(tidied)):
        return text
    return text if kind.free_text and os.path.exists(Path(directory or "", text)) else tidied


def read_text(row: Setting, entry: Entry, directory: Path | None) -> tuple[str, list[Finding]]:
    """The text that counts, and a warning if that is not what was written."""
    if entry.origin.startswith("-"):  # The shell has dealt with a flag's quotes and comments.
        return entry.value, []
    written = entry.value.strip()
    text = strip_quotes_and_comment(written, row.kind, directory)
    if text == written:
        return text, []
    if row.secret:  # Cutting a password short would weaken it.
        problem = f"{entry.key} is read as it stands, with its quotes or its `#` and all after it"
        return written, [warning(entry.origin, problem, "remove them if they are no part of it")]
    problem = f"{entry.key} is read as {show_value(text)!r}, without its quotes or comment"
    return text, [warning(entry.origin, problem, "write the value alone; a comment needs a line of its own")]


def parse(row: Setting, entry: Entry, text: str) -> Any:
    """Raises BadValue."""
    shown = "***" if row.secret else show_value(text)
    if not (row.secret or row.kind.verbatim):
        if PLACEHOLDER.search(text):
            problem = f"{entry.key} holds the unfilled placeholder {shown!r}"
            raise BadValue(error(entry.origin, problem, "put the real value in its place"))
        if re.search(r"[\x00-\x1f]", text) and re.search(r"^[A-Za-z]:|\0", text):
            problem = f"{entry.key} is read as {shown!r}, since a backslash starts an escape"
            raise BadValue(error(entry.origin, problem, "write / or \\\\ in its place"))
    try:
        return row.kind.parse(text)
    except ValueError as failure:
        problem = f"{entry.key} must be {row.kind.expected}" + ("" if row.secret else f", not {shown!r}")
        fix = "correct it, or remove it" + ("" if row.default in (None, ()) else f" for {show_value(row.default)}")
        if isinstance(failure, InvalidValue):
            problem, fix = f"{entry.key}={shown} {failure.reason}" if failure.reason else problem, failure.fix
        raise BadValue(error(entry.origin, problem, fix)) from None
