"""Writes the tables of settings into the reference page: `python -m rollserve.config.reference PAGE`."""

import ast
import inspect
import re
import sys
from collections.abc import Iterable
from itertools import pairwise
from pathlib import Path

from .settings import ignored
from .settings.model import ModelSettings
from .settings.server import ServerSettings
from .settings.table import Setting, rows
from .values import show_value

TABLES = {"model": ModelSettings, "server": ServerSettings}
IGNORED_TABLES = {"inert_model": ignored.MODEL_KEYS, "inert_server": ignored.SERVER_KEYS}


def _listed(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _docstrings(settings_class: type) -> dict[str, str]:
    """By field. Python does not keep them."""
    (definition,) = ast.parse(inspect.getsource(settings_class)).body
    return {
        ast.unparse(field.target): " ".join(ast.literal_eval(below.value).split())
        for field, below in pairwise(ast.iter_child_nodes(definition))
        if isinstance(field, ast.AnnAssign) and isinstance(below, ast.Expr)
    }


def _row(setting: Setting, help: str) -> str:
    default = "" if setting.default in (None, ()) else f"`{show_value(setting.default)}`"
    notes = [help]
    if setting.kind.expected.startswith("one of"):
        notes.append(f"It is {setting.kind.expected}.")
    if others := [*setting.aliases, *(f"${name}" for name in setting.variables)]:
        notes.append(f"Also {_listed(others)}.")
    if setting.overrides:
        notes.append(f"Overridden by {_listed(f'${name}' for name in setting.overrides)}.")
    return f"| `{setting.key}`{' †' if setting.server_wide else ''} | {default} | {' '.join(notes)} |\n"


def _ignored_row(row: ignored.IgnoredKeys) -> str:
    reason, fix = (text[0].upper() + text[1:] for text in (row.reason, row.fix))
    return f"| {_listed(row.keys.split())}{' ‡' if row.loud else ''} | {reason} | {fix} |\n"


def _table(name: str) -> str:
    if name in IGNORED_TABLES:
        return "| Keys | Why | Fix |\n|---|---|---|\n" + "".join(map(_ignored_row, IGNORED_TABLES[name]))
    helps = _docstrings(TABLES[name])
    lines = (_row(setting, helps[field]) for field, setting in rows(TABLES[name]).items())
    return "| Key | Default | Meaning |\n|---|---|---|\n" + "".join(lines)


def rewritten(page: str) -> str:
    def table(match: re.Match[str]) -> str:
        return f"<!-- {match[1]}:start -->\n{_table(match[1])}<!-- {match[1]}:end -->"

    return re.sub(r"<!-- (\w+):start -->.*?<!-- \1:end -->", table, page, flags=re.DOTALL)


if __name__ == "__main__":
    file = Path(sys.argv[1])
    file.write_text(rewritten(file.read_text("utf-8")), "utf-8")
