"""Turns a call's arguments into JSON while they are written, from each family's notation for values."""

import json
import re
import sys
from typing import ClassVar

from .formats import GEMMA_QUOTE
from .scanner import WHITESPACE, Malformed, Reading, Scanner, Sink

MAX_DEPTH = 100
_JSON_SPACE = re.compile(r"[ \t\r\n]*")
_UNESCAPED = re.compile(r'[^"\\\x00-\x1f]*')
_WORD = re.compile(r"[\w.+-]*")
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_HEX = re.compile(r"[0-9a-fA-F]+")
_JSON_WORDS = {word: word for word in ("true", "false", "null")}
_ALL_WORDS = _JSON_WORDS | {"True": "true", "False": "false", "None": "null"}


def escaped(text: str) -> str:
    """As it stands inside a JSON string."""
    return json.dumps(text, ensure_ascii=False)[1:-1]


class JsonValues:
    """JSON is checked, and passed on as it was written."""

    words: ClassVar[dict[str, str]] = _JSON_WORDS
    brackets: ClassVar[dict[str, str]] = {"[": "]"}
    is_strict = True

    def __init__(self, scanner: Scanner, write: Sink) -> None:
        self._scanner, self._write, self._depth = scanner, write, 0

    def value(self) -> Reading[None]:
        first = yield from self._scanner.next_character()
        if first == "{" or first in self.brackets:
            yield from self._scanner.take(first)
            yield from self.items(self.brackets.get(first, "}"), keyed=first == "{")
            self._write("}" if first == "{" else "]")
        elif not (yield from self._string()):
            word = yield from self._scanner.span(_WORD)
            if word not in self.words and not _NUMBER.fullmatch(word):
                raise Malformed
            self._write(self.words.get(word, word))

    def items(self, closer: str, *, keyed: bool) -> Reading[None]:
        """From after an opening bracket through its `closer`. The caller writes the closing bracket."""
        if (depth := self._depth + 1) > MAX_DEPTH:
            raise Malformed
        self._depth, comma = depth, ""
        self._write("{" if keyed else "[")
        while True:
            space = yield from self._scanner.span(_JSON_SPACE)
            if not (comma and self.is_strict) and (yield from self._scanner.take(closer)):
                break
            self._write(comma + self._spacing(space, after_mark=bool(comma)))
            if keyed:
                yield from self._key()
            yield from self.value()
            self._write(self._spacing((yield from self._scanner.span(_JSON_SPACE))))
            if (yield from self._scanner.take(closer)):
                break
            yield from self._scanner.expect(comma := ",")
        self._depth = depth - 1

    def _spacing(self, space: str, *, after_mark: bool = False) -> str:
        return space if self.is_strict else " " * after_mark

    def _key(self) -> Reading[None]:
        if not (yield from self._string()):
            raise Malformed
        yield from self._colon(":")

    def _colon(self, mark: str) -> Reading[None]:
        yield from self._scanner.expect(mark)
        self._write(":" + self._spacing((yield from self._scanner.span(_JSON_SPACE)), after_mark=True))

    def _string(self) -> Reading[bool]:
        """Reads one, if one is next."""
        if not (yield from self._scanner.take('"')):
            return False
        self._write('"')
        yield from self._scanner.stream(_UNESCAPED, self._write)
        while (yield from self._scanner.take("\\")):
            if (kind := (yield from self._scanner.read(1))) not in '"\\/bfnrtu':
                raise Malformed
            self._write("\\" + kind + ((yield from self._digits(4)) if kind == "u" else ""))
            yield from self._scanner.stream(_UNESCAPED, self._write)
        if not (yield from self._scanner.take('"')):
            raise Malformed
        self._write('"')
        return True

    def _digits(self, count: int) -> Reading[str]:
        if not _HEX.fullmatch(digits := (yield from self._scanner.read(count))):
            raise Malformed
        return digits

    def _write_text(self, text: str) -> None:
        self._write(escaped(text))


class GemmaValues(JsonValues):
    """Keys have no quotes, and a string lies between two of one token, with nothing escaped."""

    words, is_strict = _ALL_WORDS, False
    _KEY = re.compile(r"[^:,{}<]*")

    def _key(self) -> Reading[None]:
        if not (yield from self._string()):
            if not (key := (yield from self._scanner.span(self._KEY)).strip()):
                raise Malformed
            self._write(f'"{escaped(key)}"')
        yield from self._colon(":")

    def _string(self) -> Reading[bool]:
        if not (yield from self._scanner.take(GEMMA_QUOTE)):
            return (yield from super()._string())
        self._write('"')
        yield from self._scanner.until([GEMMA_QUOTE], self._write_text)
        yield from self._scanner.expect(GEMMA_QUOTE)
        self._write('"')
        return True


class PythonValues(JsonValues):
    """Python's literals, which models mix with JSON's. Nothing is evaluated."""

    words, is_strict = _ALL_WORDS, False
    brackets: ClassVar[dict[str, str]] = {"[": "]", "(": ")"}
    _ESCAPES: ClassVar[dict[str, str]] = dict(zip("\\'\"/abfnrtv\n", [*"\\'\"/\a\b\f\n\r\t\v", ""], strict=True))

    def _string(self) -> Reading[bool]:
        if (quote := (yield from self._scanner.next_character())) not in ("'", '"'):
            return False
        quote *= 3 if (yield from self._scanner.peek(quote * 3)) else 1
        yield from self._scanner.take(quote)
        self._write('"')
        while True:
            found = yield from self._scanner.until([quote, "\\"], self._write_text)
            yield from self._scanner.expect(found)
            if found == "\\":
                yield from self._escape()
                continue
            # LFM2's template escapes nothing, so a quote ends a string only where a value may end.
            space = yield from self._scanner.span(WHITESPACE)
            if (yield from self._scanner.next_character()) in ("", *",:)]}"):
                self._write('"')
                return True
            self._write_text(quote + space)

    def _escape(self) -> Reading[None]:
        kind = yield from self._scanner.read(1)
        if kind not in "xuU":
            self._write_text(self._ESCAPES.get(kind, "\\" + kind))
        elif (code := int((yield from self._digits({"x": 2, "u": 4, "U": 8}[kind])), 16)) <= sys.maxunicode:
            self._write(json.dumps(chr(code))[1:-1])  # It stays escaped, since it may be half of a surrogate pair.
        else:
            raise Malformed


class KeywordArguments(PythonValues):
    def _key(self) -> Reading[None]:
        if self._depth > 1:
            yield from super()._key()
        elif name := (yield from self._scanner.span(_WORD)):
            self._write(f'"{name}"')
            yield from self._colon("=")
        else:
            raise Malformed


def whole_value(notation: type[JsonValues], text: str) -> str | None:
    """The JSON of a text that is one value and nothing else."""
    scanner, pieces = Scanner(), list[str]()
    scanner.feed(text := text.strip(), last=True)
    try:
        next(notation(scanner, pieces.append).value(), None)
    except Malformed:
        return None
    return "".join(pieces) if scanner.position == len(text) else None
