"""How a setting is declared. A settings class is its own table: one field, one row."""

from dataclasses import dataclass, field, fields
from typing import Any

from .kinds import Kind


@dataclass(frozen=True)
class Setting:
    key: str
    kind: Kind
    default: Any
    help: str
    aliases: tuple[str, ...] = ()
    variables: tuple[str, ...] = ()  # single-purpose ones, beside OPTION_<KEY> or SERVING_<KEY>
    server_wide: bool = False  # a model's key that config.properties may give a default for
    secret: bool = False


def setting(key: str, kind: Kind, default: Any, help: str, **details: Any) -> Any:
    return field(default=default, metadata={"setting": Setting(key, kind, default, help, **details)})


def fold(key: str) -> str:
    """DJL puts prefixed and bare keys in one table, and variables lose their letter case."""
    return key.strip().lower().removeprefix("option.")


def rows(settings_class: type) -> dict[str, Setting]:
    """By attribute name."""
    return {entry.name: entry.metadata["setting"] for entry in fields(settings_class) if "setting" in entry.metadata}


def attributes(settings_class: type) -> dict[str, str]:
    """The attribute that each folded key or alias sets."""
    return {fold(key): name for name, row in rows(settings_class).items() for key in (row.key, *row.aliases)}
