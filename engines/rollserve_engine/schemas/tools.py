"""A chat's `tools` and `tool_choice`, and the calls in its earlier messages."""

import json
import re
from dataclasses import dataclass, replace

from ..protocol.sampling_params import Constraint, Tool, ToolCalls
from .conventions import CALL_STYLES, ParserSettings, call_style
from .fields import Fields, show
from .json_schema import ANY_OBJECT, MAX_SCHEMA_CHARACTERS, read_schema
from .rendering import Document
from .request import InvalidRequest

MAX_TOOLS = 512
MAX_ARGUMENT_VALUES = 100_000  # so that parsing them is brief
NAME = re.compile(r"[\w.:/-]{1,128}")
NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}


@dataclass(frozen=True)
class ToolChoice:
    """The tools of which the model is told."""

    tools: list[Document]  # for the chat template
    callable: dict[str, Fields]  # each function by its name
    parser: str | None
    parallel: bool
    optional: bool

    @property
    def markers(self) -> list[str]:
        return call_style(self.parser).markers

    def constrain(self, text: Constraint | None, ignored: list[str]) -> Constraint | None:
        """A model that may choose is left alone, unless a tool is `strict` or its text is constrained."""
        strict = {name for name, function in self.callable.items() if function.flag("strict") or not self.optional}
        if not (strict or text):
            return None
        tools, size = [], 0
        for name, function in self.callable.items():
            tools.append(Tool(name, _arguments_schema(name, function, ignored) if name in strict else ANY_OBJECT))
            if (size := size + len(tools[-1].schema)) > MAX_SCHEMA_CHARACTERS:
                raise InvalidRequest(f"the schemas of `tools` pass {MAX_SCHEMA_CHARACTERS} characters in all", "tools")
        calls = ToolCalls(tools, self.parser, self.parallel, self.optional)
        if text and self.optional:
            return replace(text, source=f"{text.source}` or `tools" if strict else text.source, calls=calls)
        ignored += [text.source] if text else []
        return Constraint("tools", calls=calls)


def _arguments_schema(name: str, function: Fields, ignored: list[str]) -> str:
    field = f"tools.{name}.parameters"
    schema = function.find("parameters")[1] or NO_ARGUMENTS
    if not isinstance(schema, dict) or schema.get("type", "object") != "object":
        raise InvalidRequest(f"`{field}` must be the schema of an object", "tools")
    return read_schema(field, {"type": "object", **schema}, ignored)


def _read_function(name: str, value: object) -> tuple[str, Fields]:
    """Of a tool, a choice of one, or a call."""
    fields = Fields(f"`{name}`", value)
    if (kind := fields.find("type")[1]) not in (None, "function"):
        raise InvalidRequest(f"`{name}.type` must be function, not {show(kind)}", name)
    function = Fields(f"`{name}.function`", fields.find("function")[1])
    called = function.find("name")[1]
    if not (isinstance(called, str) and NAME.fullmatch(called)):
        raise InvalidRequest(
            f"`{name}.function.name` must be 1 to 128 letters, digits or `_-.:/`, not {show(called)}", name
        )
    return called, function


def read_tool_choice(body: Fields, conventions: ParserSettings) -> ToolChoice | None:
    """With `tool_choice` none the model hears of no tools, which is what keeps it from calling one."""
    tools, choice = body.find("tools")[1] or [], body.find("tool_choice")[1] or "auto"
    parallel = body.flag("parallel_tool_calls") is not False
    if not isinstance(tools, list) or len(tools) > MAX_TOOLS:
        raise InvalidRequest(f"`tools` must be a list of at most {MAX_TOOLS}, not {show(tools)}", "tools")
    functions = dict(_read_function(f"tools[{index}]", tool) for index, tool in enumerate(tools))
    if len(functions) < len(tools):
        raise InvalidRequest("two of `tools` have the same name", "tools")
    if choice == "none" or (choice == "auto" and not tools):
        return None
    if choice == "auto":
        _check_auto(conventions)
    elif isinstance(choice, dict):
        name = _read_function("tool_choice", choice)[0]
        if name not in functions:
            raise InvalidRequest(f"`tool_choice` names {show(name)}, which is not among `tools`", "tool_choice")
        functions, parallel = {name: functions[name]}, False
    elif choice != "required":
        raise InvalidRequest(
            f"`tool_choice` must be none, auto, required or a function, not {show(choice)}", "tool_choice"
        )
    elif not tools:
        raise InvalidRequest("`tool_choice` is required, but there are no `tools`", "tool_choice")
    return ToolChoice(tools, functions, conventions.tool_call_parser, parallel, choice == "auto")


def _check_auto(conventions: ParserSettings) -> None:
    if not conventions.auto_tool_choice:
        cause = "option.enable_auto_tool_choice is false"
    elif conventions.tool_call_parser not in CALL_STYLES:
        cause = f"this model needs option.tool_call_parser for it, as one of {', '.join(CALL_STYLES)}"
    else:
        return
    raise InvalidRequest(
        f"`tool_choice` is auto, its default, but {cause}; `required` and a named tool work as it is", "tool_choice"
    )


def read_earlier_calls(name: str, calls: object) -> list[Document]:
    """OpenAI's arguments are JSON in a string, and templates want the object."""
    if not isinstance(calls, list) or len(calls) > MAX_TOOLS:
        raise InvalidRequest(f"`{name}` must be a list of at most {MAX_TOOLS}, not {show(calls)}", "messages")
    read = []
    for index, call in enumerate(calls):
        called, function = _read_function(f"{name}[{index}]", call)
        arguments = _read_arguments(f"{name}[{index}].function.arguments", function.find("arguments")[1] or {})
        read.append(call | {"type": "function", "function": {"name": called, "arguments": arguments}})
    return read


def _read_arguments(name: str, value: object) -> Document:
    if isinstance(value, str):
        if value.count(",") + value.count("[") + value.count("{") > MAX_ARGUMENT_VALUES:
            raise InvalidRequest(
                f"`{name}` holds more than {MAX_ARGUMENT_VALUES} values, which is the limit", "messages"
            )
        try:
            value = json.loads(value, strict=False)
        except (ValueError, RecursionError) as error:
            raise InvalidRequest(f"`{name}` is not valid JSON: {error}", "messages") from None
    if not isinstance(value, dict):
        raise InvalidRequest(f"`{name}` must be a JSON object, not {show(value)}", "messages")
    return value
