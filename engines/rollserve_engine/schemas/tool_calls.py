"""Reads the calls that a model has written."""

import json
import re
from typing import Any, NamedTuple, NoReturn

from .conventions import CallStyle

BLANKS = re.compile(r"\s*")
NAME_THEN_ARGUMENTS = re.compile(r"([^\s[{]+)\s*(?:\[ARGS\])?")  # as newer Mistral models write a call
ARGUMENT_KEYS = ("arguments", "parameters")


class ToolCall(NamedTuple):
    name: str
    arguments: str  # JSON, as the model wrote it


def _refuse(text: str) -> NoReturn:
    raise ValueError(text)


# Numbers are passed on as they were written, so their values do not matter.
_decode = json.JSONDecoder(parse_int=len, parse_float=len, parse_constant=_refuse).raw_decode


class Reader:
    """Raises ValueError where the text is not as expected."""

    def __init__(self, text: str, start: int) -> None:
        self.text, self.at = text, start

    def _skip_blanks(self) -> int:
        blanks = BLANKS.match(self.text, self.at)
        return blanks.end() if blanks else self.at

    def sees(self, mark: str) -> bool:
        return self.text.startswith(mark, self._skip_blanks())

    def takes(self, mark: str) -> bool:
        if seen := bool(mark) and self.sees(mark):
            self.at = self._skip_blanks() + len(mark)
        return seen

    def expect(self, mark: str) -> None:
        if not self.takes(mark):
            raise ValueError(mark)

    @property
    def ended(self) -> bool:
        return self._skip_blanks() == len(self.text)

    def value(self) -> tuple[Any, str]:
        """The next JSON value, and its spelling."""
        start = self._skip_blanks()
        value, self.at = _decode(self.text, start)
        return value, self.text[start : self.at]

    def call(self) -> ToolCall:
        self.expect("{")
        members: dict[str, tuple[Any, str]] = {}
        while not members or self.takes(","):
            key = str(self.value()[0])
            self.expect(":")
            members[key] = self.value()
        self.expect("}")
        given = [members[key] for key in ARGUMENT_KEYS if key in members] or [({}, "{}")]
        return _checked(members.get("name", [None])[0], *given[0])

    def calls(self, style: CallStyle) -> list[ToolCall]:
        """Those that follow one opener."""
        if not self.takes(style.opener) and not style.bare:
            raise ValueError(style.opener)
        if style.listed and (named := NAME_THEN_ARGUMENTS.match(self.text, self._skip_blanks())):
            self.at = named.end()
            return [_checked(named[1], *self.value())]
        listed = self.takes("[")
        calls = [self.call()]
        while self.takes("," if listed else ";") or self.sees("{"):
            calls.append(self.call())
        if listed:
            self.expect("]")
        if style.closer and not self.ended:
            self.expect(style.closer)
        return calls


def _checked(name: object, arguments: object, spelling: str) -> ToolCall:
    if isinstance(arguments, str):  # Some models write them as OpenAI's API does.
        spelling = arguments.strip()
        arguments, end = _decode(spelling)
        spelling.encode()
        if end < len(spelling):
            raise ValueError(spelling)
    if not isinstance(name, str) or not isinstance(arguments, dict):
        raise ValueError(spelling)
    return ToolCall(name, spelling)


def read_calls(text: str, style: CallStyle, names: frozenset[str]) -> tuple[list[ToolCall], str]:
    """The calls in a text that begins where the first may, and the rest of it. A malformed one is part of the rest."""
    calls, rest, at = [], [], 0
    while at < len(text):
        reader = Reader(text, at)
        try:
            found = reader.calls(style)
            if not names.issuperset(call.name for call in found):
                raise ValueError(text)
        except (ValueError, RecursionError):
            following = text.find(style.opener, reader.at + (reader.at == at)) if style.opener else -1
            end = following if following >= 0 else len(text)
            rest.append(text[at:end])
            at = end
        else:
            calls += found
            at = reader.at
    return calls, "".join(rest)
