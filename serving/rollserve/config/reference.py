"""Writes the tables of settings into the reference page: `python -m rollserve.config.reference PAGE`."""

import re
import sys
from pathlib import Path

from .model_settings import ModelSettings
from .resolve import show_value
from .server_settings import ServerSettings
from .table import Setting, rows

TABLES = {"model": ModelSettings, "server": ServerSettings}


def _row(setting: Setting) -> str:
    default = "" if setting.default in (None, ()) else f"`{show_value(setting.default)}`"
    notes = [setting.help]
    if setting.kind.expected.startswith("one of"):
        notes.append(f"It is {setting.kind.expected}.")
    if others := [*setting.aliases, *(f"${name}" for name in setting.variables)]:
        notes.append(f"Also {', '.join(f'`{name}`' for name in others)}.")
    return f"| `{setting.key}`{' †' if setting.server_wide else ''} | {default} | {' '.join(notes)} |\n"


def rewritten(page: str) -> str:
    def table(match: re.Match[str]) -> str:
        body = "".join(map(_row, rows(TABLES[match[1]]).values()))
        return f"<!-- {match[1]}:start -->\n| Key | Default | Meaning |\n|---|---|---|\n{body}<!-- {match[1]}:end -->"

    return re.sub(r"<!-- (\w+):start -->.*?<!-- \1:end -->", table, page, flags=re.DOTALL)


if __name__ == "__main__":
    file = Path(sys.argv[1])
    file.write_text(rewritten(file.read_text()))
