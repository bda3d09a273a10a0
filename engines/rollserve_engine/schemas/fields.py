"""Reads typed values out of a JSON object, with errors that name the field."""

import json
import math
from typing import Any

from .request import InvalidRequest, check_characters

LARGEST_INTEGER = 2**64


def show(value: object) -> str:
    if isinstance(value, list | dict):
        return f"{'a list' if isinstance(value, list) else 'an object'} of {len(value)} item(s)"
    text = json.dumps(value[:60] if isinstance(value, str) else value)
    return text if len(text) <= 60 else text[:57] + "..."


def checked_text(name: str, value: object) -> str:
    if not isinstance(value, str) or not value:
        raise InvalidRequest(f"`{name}` must be a non-empty string, not {show(value)}", name)
    check_characters(name, len(value))
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise InvalidRequest(f"`{name}` holds half of a surrogate pair at character {error.start}", name) from None
    return value


def checked_ids(name: str, value: object) -> list[int]:
    if not isinstance(value, list) or not all(type(id) is int for id in value):
        raise InvalidRequest(f"`{name}` must be a list of token ids", name)
    return value


def _as_number(value: object) -> int | float | None:
    """Shell scripts and forms often send numbers as strings."""
    if isinstance(value, str) and len(value) < 40:
        for convert in (int, float):
            try:
                value = convert(value)
                break
            except ValueError:
                continue
    if isinstance(value, bool) or not isinstance(value, int | float) or not abs(value) <= LARGEST_INTEGER:
        return None
    return value


class Fields:
    """A null counts as absent. Where several names are given they are aliases, and the first one present wins."""

    def __init__(self, name: str, value: object) -> None:
        if not isinstance(value, dict):
            raise InvalidRequest(f"{name} must be a JSON object, not {show(value)}")
        self._values: dict[str, Any] = value
        self._read: set[str] = set()
        self.ignored: list[str] = []  # what has no effect inside the fields that were read

    def find(self, *names: str) -> tuple[str, Any]:
        self._read.update(names)
        name = next((name for name in names if self._values.get(name) is not None), names[0])
        return name, self._values.get(name)

    def nested(self, name: str) -> "Fields":
        """PHP and Lua write an empty object as an empty list."""
        value = self.find(name)[1]
        return Fields(f"`{name}`", {} if value in (None, []) else value)

    def unread(self) -> list[str]:
        """The fields that had no effect. Those that are null or false are left out: clients send many."""
        asking = (name for name, value in self._values.items() if value is not None and value is not False)
        return [name for name in asking if name not in self._read] + self.ignored

    def rest(self) -> dict[str, Any]:
        """The fields that were not read, for another parser."""
        return {name: value for name, value in self._values.items() if name not in self._read}

    def flag(self, *names: str) -> bool | None:
        name, value = self.find(*names)
        if isinstance(value, str) and value.lower() in ("true", "false"):
            return value.lower() == "true"
        if value is None or isinstance(value, bool):
            return value
        raise InvalidRequest(f"`{name}` must be true or false, not {show(value)}", name)

    def text(self, *names: str) -> str | None:
        name, value = self.find(*names)
        return None if value is None else checked_text(name, value)

    def prompts(self, name: str, limit: float = math.inf) -> list[str | list[int]]:
        """OpenAI's way to give one input or several, as text or as token ids."""
        value = self.find(name)[1]
        if value is None or value == []:
            raise InvalidRequest(f"`{name}` is required: a string, a list of token ids, or a list of either", name)
        entries = value if isinstance(value, list) and not isinstance(value[0], int) else [value]
        if len(entries) > limit:
            raise InvalidRequest(f"`{name}` has {len(entries)} entries; the limit is {limit}", name)
        return [checked_ids(name, entry) if isinstance(entry, list) else checked_text(name, entry) for entry in entries]

    def integer(
        self, *names: str, minimum: float = -math.inf, maximum: float = math.inf, unset: int | None = None
    ) -> int | None:
        """`unset` is a value that counts as absent."""
        name, value = self.find(*names)
        if value in (None, unset):
            return None
        number = _as_number(value)
        if number is None or number != int(number) or not minimum <= number <= maximum:
            raise InvalidRequest(f"`{name}` must be a whole number{_range(minimum, maximum)}, not {show(value)}", name)
        return int(number)

    def number(
        self, name: str, default: float, *, minimum: float = 0, maximum: float = math.inf, zero: bool = True
    ) -> float:
        value = self.find(name)[1]
        if value is None:
            return default
        number = _as_number(value)
        if number is None or not minimum <= number <= maximum or (number == 0 and not zero):
            allowed = _range(minimum, maximum) + ("" if zero else " other than 0")
            raise InvalidRequest(f"`{name}` must be a number{allowed}, not {show(value)}", name)
        return float(number)

    def refuse(self, *names: str) -> None:
        """For a feature that we lack and whose absence would change the output."""
        for name in names:
            if self.find(name)[1]:
                raise InvalidRequest(f"`{name}` is not supported", name)


def _range(minimum: float, maximum: float) -> str:
    if maximum < math.inf:
        return f" from {minimum:g} to {maximum:g}"
    return f" of at least {minimum:g}" if minimum > -math.inf else ""
