"""Reads tool calls while the model writes them, in each family's syntax."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field

from ...protocol.sampling_params import Tool, ToolCalls
from .arguments import GemmaValues, JsonValues, KeywordArguments, PythonValues, escaped, whole_value
from .formats import ARGS, CALL_ID, Syntax, tool_call_format
from .scanner import WHITESPACE, Malformed, Reading, Scanner, Sink

NAME_CHARACTERS = r"[\w.:/-]"
NAME = re.compile(f"{NAME_CHARACTERS}*")
_ARGUMENT_KEYS = ("arguments", "parameters")
_PARAMETER_NAME = re.compile(r"[^<>\n]*")
_PARAMETER, _END_PARAMETER, _END_FUNCTION = "<parameter=", "</parameter>", "</function>"


@dataclass
class ToolCall:
    name: str | None = None  # set once it is known to be a tool of the request
    arguments: list[str] = field(default_factory=list)  # pieces of JSON
    complete: bool = False


class CallReader:
    """Raises Malformed where the text is no call of one of the tools.

    The arguments' closing brace is written only when the whole call is right, so a broken call is never valid JSON.
    """

    def __init__(self, scanner: Scanner, allowed: ToolCalls, on_complete: Callable[[], None]) -> None:
        self._scanner, self._on_complete = scanner, on_complete
        self._tools, self.style = {tool.name: tool for tool in allowed.tools}, tool_call_format(allowed.parser)
        self.calls: list[ToolCall] = []

    def read_calls(self) -> Reading[None]:
        """Those that follow one opener."""
        scanner, style = self._scanner, self.style
        opened = yield from scanner.take(style.opener)
        listed = yield from scanner.accept("[")
        yield from self._call()
        while listed and (yield from scanner.accept(",")):
            self.complete()
            yield from self._call()
        if listed:
            yield from scanner.expect("]")
        if style.closer and (opened or (yield from scanner.peek(style.closer))):
            yield from self._through_closer()
        else:
            self.complete()
            while not listed and (yield from self._another_follows()):
                yield from self._call()
                self.complete()

    def _another_follows(self) -> Reading[bool]:
        return (yield from self._scanner.accept(";")) or (yield from self._scanner.peek("{"))

    def _through_closer(self) -> Reading[None]:
        while not (yield from self._scanner.accept(self.style.closer)) and (yield from self._scanner.next_character()):
            if not (yield from self._another_follows()):
                raise Malformed
            self.complete()
            yield from self._call()
        self.complete()

    def complete(self) -> None:
        self.calls[-1].arguments.append("}")
        self.calls[-1].complete = True
        self._on_complete()

    def _call(self) -> Reading[None]:
        """JSON is read in any family's markers: an enforced call is written so, and models fall back on it."""
        scanner, syntax = self._scanner, self.style.syntax
        if (yield from scanner.accept("{")):
            yield from self._json_call()
        elif syntax is Syntax.XML:
            yield from self._xml_call()
        elif syntax is Syntax.PYTHON:
            name = yield from scanner.span(NAME)
            yield from scanner.expect("(")
            yield from KeywordArguments(scanner, self._begin(name)).items(")", keyed=True)
        elif syntax is Syntax.GEMMA:
            yield from scanner.expect("call:")
            yield from self.read_arguments((yield from scanner.span(NAME)), GemmaValues)
        elif syntax is Syntax.MISTRAL:
            name = yield from scanner.span(NAME)
            if (yield from scanner.accept(CALL_ID)):
                yield from scanner.span(NAME)
            yield from scanner.accept(ARGS)
            yield from self.read_arguments(name)
        else:
            raise Malformed

    def _begin(self, name: str) -> Sink:
        if name not in self._tools:
            raise Malformed
        self.calls.append(ToolCall(name))
        return self.calls[-1].arguments.append

    def read_arguments(self, name: str, notation: type[JsonValues] = JsonValues) -> Reading[None]:
        yield from self._scanner.expect("{")
        yield from notation(self._scanner, self._begin(name)).items("}", keyed=True)

    def _json_value(self) -> Reading[str]:
        pieces: list[str] = []
        yield from self._scanner.span(WHITESPACE)
        yield from JsonValues(self._scanner, pieces.append).value()
        return "".join(pieces)

    def _json_call(self) -> Reading[None]:
        """After its opening brace. The name may come last, and other keys are passed over."""
        self.calls.append(call := ToolCall())
        more = True
        while more:
            key = _as_text((yield from self._json_value()))
            yield from self._scanner.expect(":")
            if key in _ARGUMENT_KEYS and not call.arguments:
                yield from self._json_arguments(call)
            elif key == "name" and not call.name:
                if (name := _as_text((yield from self._json_value()))) not in self._tools:
                    raise Malformed
                call.name = name
            else:
                yield from self._json_value()
            more = yield from self._scanner.accept(",")
        yield from self._scanner.expect("}")
        if not call.name:
            raise Malformed
        if not call.arguments:
            call.arguments.append("{")

    def _json_arguments(self, call: ToolCall) -> Reading[None]:
        if (yield from self._scanner.accept("{")):
            yield from JsonValues(self._scanner, call.arguments.append).items("}", keyed=True)
            return
        # Some models put them in a string, as OpenAI's API does.
        arguments = whole_value(JsonValues, _as_text((yield from self._json_value()))) or ""
        if not arguments.startswith("{") or re.search("[\ud800-\udfff]", arguments):
            raise Malformed
        call.arguments.append(arguments.removesuffix("}"))

    def _xml_call(self) -> Reading[None]:
        scanner, comma = self._scanner, ""
        yield from scanner.expect("<function=")
        name = yield from scanner.span(NAME)
        yield from scanner.expect(">")
        write = self._begin(name)
        write("{")
        while not (yield from scanner.accept(_END_FUNCTION)):
            yield from scanner.expect(_PARAMETER)
            parameter = yield from scanner.span(_PARAMETER_NAME)
            yield from scanner.expect(">")
            yield from scanner.take("\n")
            write(f'{comma}"{escaped(parameter)}": ')
            yield from self._xml_value(self._tools[name], parameter, write)
            comma = ", "

    def _xml_value(self, tool: Tool, parameter: str, write: Sink) -> Reading[None]:
        """Values have no quotes, so only the tool's schema can tell the text `1` from the number."""
        is_text = parameter in tool.text_parameters
        if is_text and parameter in tool.nullable_parameters:
            for end in (f"{word}{gap}{_END_PARAMETER}" for word in ("None", "null") for gap in ("\n", "")):
                is_text = is_text and not (yield from self._scanner.peek(end))
        if is_text:
            write('"')
            yield from self._xml_text(lambda text: write(escaped(text)))
            write('"')
            return
        pieces: list[str] = []
        yield from self._xml_text(pieces.append)
        value = whole_value(PythonValues, text := "".join(pieces))
        write(value if value and not value.startswith('"') else f'"{escaped(text)}"')

    def _xml_text(self, sink: Sink) -> Reading[None]:
        """Nothing is escaped, so a closing tag counts only if what must follow it does."""
        scanner = self._scanner
        while True:
            if not (end := (yield from scanner.until(["\n" + _END_PARAMETER, _END_PARAMETER], sink))):
                raise Malformed
            yield from scanner.take(end)
            blank = []
            # The last line break is left, since it may belong to the next closing tag.
            while (
                not (yield from scanner.peek("\n" + _END_PARAMETER)) and (yield from scanner.next_character()).isspace()
            ):
                blank.append((yield from scanner.read(1)))
            if (yield from scanner.peek(_PARAMETER)) or (yield from scanner.peek(_END_FUNCTION)):
                return
            sink(end + "".join(blank))


def _as_text(value: str) -> str:
    if not value.startswith('"'):
        raise Malformed
    return str(json.loads(value))
