"""Turns layers of entries into typed settings, and says what is wrong with them."""

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

from .findings import Finding, Level, in_order, note, warning
from .properties import Entry
from .settings.table import attribute, fold, rows
from .values import BadValue, parse, read_text, show_value

Settings = TypeVar("Settings")
Layer = Sequence[Entry]

LOG_WIDTH = 100


class InForce(NamedTuple):
    key: str
    value: str | None
    origin: str | None  # none for a default


@dataclass
class Resolved(Generic[Settings]):
    settings: Settings
    sources: dict[str, Entry] = field(default_factory=dict)  # by attribute; without quotes and comments
    unknown: dict[str, Entry] = field(default_factory=dict)  # by folded key
    refused: dict[str, tuple[Entry, Finding]] = field(default_factory=dict)  # by attribute; these keep their defaults
    findings: list[Finding] = field(default_factory=list)
    default_origin: str = ""

    def origin(self, *names: str) -> str:
        """Where the first of these attributes that was given was set."""
        return next((self.sources[name].origin for name in names if name in self.sources), self.default_origin)

    @property
    def warnings(self) -> list[Finding]:
        """With the notes."""
        return [finding for finding in in_order(self.findings) if finding.level is not Level.ERROR]

    def table(self) -> list[InForce]:
        """Every row, with no secret in it."""
        table = []
        for name, row in rows(type(self.settings)).items():
            value, source = getattr(self.settings, name), self.sources.get(name)
            shown = None if value in (None, ()) else "***" if row.secret else show_value(value)
            table.append(InForce(row.key, shown, source.origin if source else None))
        return table

    def in_force(self, *, with_defaults: bool = True) -> list[str]:
        """A line for each setting that was given, then a few for all the defaults."""
        table = [row for row in self.table() if row.value is not None]
        defaults = ", ".join(f"{key}={value}" for key, value, origin in table if not origin)
        wrapped = textwrap.wrap(defaults, LOG_WIDTH, break_on_hyphens=False) if with_defaults else []
        given = [f"{key}={value}  ({origin})" for key, value, origin in table if origin]
        return [*given, *(f"defaults: {line}" for line in wrapped)]


class Resolver(Generic[Settings]):
    def __init__(self, settings_class: type[Settings], directory: Path | None) -> None:
        """`directory` is where relative paths start."""
        self._class, self._rows, self._directory = settings_class, rows(settings_class), directory
        self._findings: list[Finding] = []

    def resolve(self, layers: Sequence[Layer]) -> Resolved[Settings]:
        """`layers` run from the strongest to the weakest. A bad value is an error among the findings."""
        sources, refused = {}, {}
        values: dict[str, Any] = {}
        chosen = self._choose(layers)
        for name in filter(chosen.__contains__, self._rows):
            row, entry = self._rows[name], chosen.pop(name)
            text, findings = read_text(row, entry, self._directory)
            self._findings += findings
            entry = Entry(entry.key, text, entry.origin)
            try:
                values[name] = parse(row, entry, text)
                sources[name] = entry
            except BadValue as bad:
                refused[name] = entry, bad.finding
                self._findings.append(bad.finding)
        unknown = {fold(entry.key): entry for entry in chosen.values()}
        return Resolved(self._class(**values), sources, unknown, refused, self._findings)

    def _choose(self, layers: Sequence[Layer]) -> dict[str, Entry]:
        """The winner for each attribute, and under `?key` for each key that is not in the table."""
        chosen: dict[str, Entry] = {}
        for layer in layers:
            stronger = dict(chosen)
            for name, entry in self._one_of_each(layer).items():
                row = self._rows.get(name)
                if winner := stronger.get(name) or stronger.get((row and row.refines) or ""):
                    self._overridden(entry, winner)
                else:
                    chosen[name] = entry
        return chosen

    def _overridden(self, loser: Entry, winner: Entry) -> None:
        # Between two files, the weaker holds the server's defaults, which are there to be overridden.
        if loser.value.strip().lower() != winner.value.strip().lower() and not (loser.in_file and winner.in_file):
            problem = f"{loser.key} has no effect: {winner.origin} sets {winner.key} and wins"
            self._findings.append(
                note(loser.origin, problem) if loser.in_file else warning(loser.origin, problem, "remove one of them")
            )

    def _one_of_each(self, layer: Layer) -> dict[str, Entry]:
        """The last wins, but an alias never beats the key's own name."""
        last: dict[str, Entry] = {}
        for entry in layer:
            name = attribute(self._class, entry.key) or f"?{fold(entry.key)}"
            row, earlier = self._rows.get(name), last.get(name)
            if row and not read_text(row, entry, self._directory)[0]:
                problem = f"{entry.key} has no value, so it has no effect"
                self._findings.append(warning(entry.origin, problem, "give it one, or remove it"))
                continue
            if row and earlier and fold(earlier.key) == fold(row.key) != fold(entry.key):
                problem = (
                    f"{entry.key} has no effect: it is another name for {earlier.key}, which {earlier.origin} sets"
                )
                self._findings.append(warning(entry.origin, problem, "remove one of them"))
                continue
            if earlier:
                problem = f"{show_value(entry.key)} is set again, and replaces {earlier.origin}"
                self._findings.append(warning(entry.origin, problem, "remove one of them"))
            last[name] = entry
        return last
