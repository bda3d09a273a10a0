"""How a setting is declared. A settings class is its own table: a field is a row, and its docstring the help."""

from dataclasses import dataclass, field, fields
from enum import StrEnum
from functools import cache
from typing import Any

from .value_types import ValueType


class Scope(StrEnum):
    """The part of rollserve that alone reads a key. Each completes "it is for ..."."""

    LOADING = "the built-in handlers"
    ROLLING = "rolling mode"
    PLAIN = "plain mode"
    EMBEDDING = "embeddings"
    PETALS = "the Petals back end"


@dataclass(frozen=True)
class Setting:
    key: str
    kind: ValueType
    default: Any
    aliases: tuple[str, ...] = ()
    variables: tuple[str, ...] = ()  # single-purpose ones, weaker than OPTION_<KEY> or SERVING_<KEY>; the first wins
    overrides: tuple[str, ...] = ()  # SageMaker's variables, which beat the file; the first wins
    server_wide: bool = False  # a model's key that config.properties may give a default for
    secret: bool = False
    safeguard: bool = False  # to misspell or misplace it is an error, since that would leave it off
    scope: Scope | None = None
    refines: str | None = None  # the general key that this one overrides, unless that was set in a stronger layer
    bare_only: bool = False  # with `option.` before it, it is another key


def setting(key: str, kind: ValueType, default: Any, **details: Any) -> Any:
    return field(default=default, metadata={"setting": Setting(key, kind, default, **details)})


def bare(key: str) -> str:
    return key[len("option.") :] if key.lower().startswith("option.") else key


def fold(key: str) -> str:
    """DJL puts prefixed and bare keys in one table, and variables lose their letter case."""
    return bare(key).lower()


def rows(settings_class: type) -> dict[str, Setting]:
    """By attribute name."""
    return {entry.name: entry.metadata["setting"] for entry in fields(settings_class) if "setting" in entry.metadata}


@cache
def _attributes(settings_class: type) -> dict[str, str]:
    return {fold(key): name for name, row in rows(settings_class).items() for key in (row.key, *row.aliases)}


def attribute(settings_class: type, key: str) -> str | None:
    """The attribute that a key or an alias sets."""
    name = _attributes(settings_class).get(fold(key))
    return None if name and rows(settings_class)[name].bare_only and bare(key) != key else name
