"""Turns layers of entries into typed settings, and says what is wrong with them."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from typing import Any, Generic, TypeVar

from . import inert
from .entries import ConfigError, Entry
from .table import Setting, attributes, fold, rows

Settings = TypeVar("Settings")

TRAILING_COMMENT = re.compile(r"\s+#.*", re.DOTALL)
PLACEHOLDER = re.compile(r"\{\{.*\}\}")


@dataclass
class Resolved(Generic[Settings]):
    settings: Settings
    sources: dict[str, Entry]  # by attribute
    warnings: list[str] = field(default_factory=list)

    def in_force(self) -> list[str]:
        """A line for each setting that was given, then one for all the defaults."""
        given, defaults = [], []
        for name, row in rows(type(self.settings)).items():
            value = getattr(self.settings, name)
            line = f"{row.key}={'***' if row.secret else show_value(value)}"
            if name in self.sources:
                given.append(f"{line}  ({self.sources[name].origin})")
            elif value not in (None, ()) and not row.secret:
                defaults.append(line)
        return [*given, f"defaults: {', '.join(defaults)}"]


def show_value(value: object) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        return f"{value:g}"
    return ",".join(value) if type(value) is tuple else str(value)


def nearest(key: str, known: Iterable[str]) -> str | None:
    """The known key that this one is most likely a slip for. The prefix may be what is misspelt."""
    by_folded = {fold(name): name for name in known}
    guesses = (fold(key), fold(key).partition(".")[2])
    matches = [match for guess in guesses for match in get_close_matches(guess, by_folded, n=1, cutoff=0.8)]
    return by_folded[matches[0]] if matches else None


class Resolver(Generic[Settings]):
    def __init__(self, settings_class: type[Settings], inert_keys: dict[str, str]) -> None:
        self._class, self._inert_keys = settings_class, inert_keys
        self._rows, self._attributes = rows(settings_class), attributes(settings_class)
        self.warnings: list[str] = []
        self.unknown: dict[str, Entry] = {}

    def resolve(self, layers: Sequence[Sequence[Entry]]) -> Resolved[Settings]:
        """`layers` run from the strongest to the weakest."""
        chosen: dict[str, Entry] = {}
        for layer in layers:
            for name, entry in self._last_of_each(layer).items():
                winner = chosen.setdefault(name, entry)
                if winner.value.strip() != entry.value.strip() and entry.origin.startswith("$"):
                    self.warnings.append(f"{entry.origin} has no effect: {winner.origin} sets {winner.key} and wins")
        values, errors = {}, []
        for name, entry in chosen.items():
            try:
                values[name] = self._parse(self._rows[name], entry)
            except ConfigError as error:
                errors.append(str(error))
        if errors:
            raise ConfigError("\n".join(errors))
        return Resolved(self._class(**values), chosen, self.warnings)

    def _last_of_each(self, layer: Sequence[Entry]) -> dict[str, Entry]:
        last: dict[str, Entry] = {}
        for entry in layer:
            name = self._attributes.get(fold(entry.key))
            if name is None:
                self.unknown.setdefault(fold(entry.key), entry)
            elif not entry.value.strip():
                self.warnings.append(f"{entry.origin}: {entry.key} has no value, so it has no effect")
            else:
                if name in last:
                    self.warnings.append(f"{entry.origin}: {entry.key} is set again, and replaces {last[name].origin}")
                last[name] = entry
        return last

    def _parse(self, row: Setting, entry: Entry) -> Any:
        text = entry.value.strip()
        if not row.secret:
            if PLACEHOLDER.search(text):
                raise ConfigError(f"{entry.origin}: {entry.key} holds the unfilled placeholder {text!r}")
            tidied = re.sub(r"""^(["'])(.*)\1$""", r"\2", TRAILING_COMMENT.sub("", text))
            # A path may really hold quotes or a `#`; a hub id never does.
            if tidied != text and (not row.kind.free_text or re.fullmatch(r"[\w.-]+(/[\w.-]+)?", tidied)):
                self.warnings.append(
                    f"{entry.origin}: {entry.key} is read as {tidied!r}, without its quotes or comment"
                )
                text = tidied
        try:
            return row.kind.parse(text)
        except ValueError:
            given = "" if row.secret else f", not {text!r}"
            raise ConfigError(f"{entry.origin}: {entry.key} must be {row.kind.expected}{given}") from None

    def explain_unknown(self, entry: Entry, elsewhere: str | None = None) -> str:
        """Never shows the value: an unknown key may hold a secret."""
        reason = inert.reason(entry.key, self._inert_keys) or elsewhere
        if reason:
            return f"{entry.origin}: {entry.key} has no effect: {reason}"
        known = [key for row in self._rows.values() for key in (*row.aliases, row.key)] + inert.names(self._inert_keys)
        guess = nearest(entry.key, known)
        if guess and fold(guess) in self._attributes:
            guess = self._rows[self._attributes[fold(guess)]].key
        return f"{entry.origin}: {entry.key!r} is not a setting and has no effect" + (
            f"; did you mean {guess}?" if guess else ""
        )
