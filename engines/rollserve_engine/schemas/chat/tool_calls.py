"""Finds the tool calls in a model's finished text."""

import json
import re
from typing import Any, NamedTuple, NoReturn

from .formats import ToolCallFormat

WHITESPACE = re.compile(r"\s*")
NAME_THEN_ARGUMENTS = re.compile(r"([^\s[{]+)\s*(?:\[ARGS\])?")  # as newer Mistral models write a call
ARGUMENT_KEYS = ("arguments", "parameters")
MAX_MALFORMED = 64  # Each of json's errors counts the lines before it, so giving up keeps the work linear.


class ToolCall(NamedTuple):
    name: str
    arguments: str  # JSON, as the model wrote it


def _refuse(text: str) -> NoReturn:
    raise ValueError(text)


# Numbers are passed on as they were written, so their values do not matter.
_decode = json.JSONDecoder(parse_int=len, parse_float=len, parse_constant=_refuse).raw_decode


class CallScanner:
    """Raises ValueError where the text is not as expected."""

    def __init__(self, text: str, start: int) -> None:
        self.text, self.at = text, start

    def _skip_whitespace(self) -> int:
        match = WHITESPACE.match(self.text, self.at)
        return match.end() if match else self.at

    def peek(self, mark: str) -> bool:
        return self.text.startswith(mark, self._skip_whitespace())

    def accept(self, mark: str) -> bool:
        if seen := bool(mark) and self.peek(mark):
            self.at = self._skip_whitespace() + len(mark)
        return seen

    def expect(self, mark: str) -> None:
        if not self.accept(mark):
            raise ValueError(mark)

    @property
    def ended(self) -> bool:
        return self._skip_whitespace() == len(self.text)

    def value(self) -> tuple[Any, str]:
        """The next JSON value, and its source text."""
        start = self._skip_whitespace()
        value, self.at = _decode(self.text, start)
        return value, self.text[start : self.at]

    def call(self) -> ToolCall:
        self.expect("{")
        members: dict[str, tuple[Any, str]] = {}
        while not members or self.accept(","):
            key = str(self.value()[0])
            self.expect(":")
            members[key] = self.value()
        self.expect("}")
        given = [members[key] for key in ARGUMENT_KEYS if key in members] or [({}, "{}")]
        return _checked(members.get("name", [None])[0], *given[0])

    def calls(self, style: ToolCallFormat) -> list[ToolCall]:
        """The calls that follow one opening marker."""
        if not self.accept(style.opener) and not style.bare:
            raise ValueError(style.opener)
        if style.listed and (named := NAME_THEN_ARGUMENTS.match(self.text, self._skip_whitespace())):
            self.at = named.end()
            return [_checked(named[1], *self.value())]
        listed = self.accept("[")
        calls = [self.call()]
        while self.accept("," if listed else ";") or self.peek("{"):
            calls.append(self.call())
        if listed:
            self.expect("]")
        if style.closer and not self.ended:
            self.expect(style.closer)
        return calls


def _checked(name: object, arguments: object, source: str) -> ToolCall:
    if isinstance(arguments, str):  # Some models write them as OpenAI's API does.
        source = arguments.strip()
        arguments, end = _decode(source)
        source.encode()
        if end < len(source):
            raise ValueError(source)
    if not isinstance(name, str) or not isinstance(arguments, dict):
        raise ValueError(source)
    return ToolCall(name, source)


def read_calls(text: str, style: ToolCallFormat, names: frozenset[str]) -> tuple[list[ToolCall], list[range]]:
    """The calls in a text that starts at the first marker, and where the rest is, which keeps malformed calls."""
    calls: list[ToolCall] = []
    rest: list[range] = []
    at = 0
    while at < len(text):
        reader = CallScanner(text, at)
        try:
            found = reader.calls(style)
            if not names.issuperset(call.name for call in found):
                raise ValueError(text)
        except (ValueError, RecursionError):
            following = text.find(style.opener, reader.at + (reader.at == at)) if style.opener else -1
            end = following if following >= 0 and len(rest) < MAX_MALFORMED else len(text)
            rest.append(range(at, end))
            at = end
        else:
            calls += found
            at = reader.at
    return calls, rest
