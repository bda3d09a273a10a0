"""The chat request that every dialect fills, and its translation to a `GenerationRequest`."""

import json
import re
from dataclasses import dataclass, field, replace
from typing import Literal

from ...protocol.generate import ChatPrompt, FieldNames, PromptImage
from ...protocol.sampling_params import Constraint, SamplingParams, Tool, ToolCalls
from ..fields import Fields, checked_text, show
from ..json_schema import ANY_OBJECT, MAX_SCHEMA_CHARACTERS, property_types, read_schema
from ..rendering import Document
from ..request import GenerationRequest, InvalidRequest
from .formats import CALL, HARMONY, TOOL_CALL_FORMATS, Syntax, reasoning_format, tool_call_format
from .parser_settings import GENERAL_PARSER, ParserSettings
from .tool_calls import NAME_CHARACTERS

REST_OF_CONTEXT = 1 << 30  # as `max_new_tokens`
MAX_MESSAGES = 10_000
MAX_TOOLS = 512
TOOL_NAME = re.compile(NAME_CHARACTERS + "{1,128}")
NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}
# Arguments of `apply_chat_template` itself, which a template's variables must not stand in for.
RESERVED_VARIABLES = {
    *("chat_template", "messages", "conversation", "tokenize", "padding", "truncation", "max_length", "self"),
    *("tokenizer_kwargs", "add_generation_prompt", "continue_final_message", "tools"),
}

ToolChoice = Literal["none", "auto", "required"]


@dataclass
class ChatRequest:
    """Messages and tools have the form that transformers gives to chat templates."""

    messages: list[Document]
    parameters: SamplingParams  # with the constraint on the content, if there is one
    seed_given: bool = False
    n: int = 1
    tools: list[Document] = field(default_factory=list)
    tool_choice: ToolChoice = "auto"
    tool_name: str | None = None  # With `required`: the one tool to call.
    parallel_tool_calls: bool = True
    template_variables: Document = field(default_factory=dict)
    required_variables: list[str] = field(default_factory=list)  # those that the template must not ignore
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    include_reasoning: bool = True
    ignored: list[str] = field(default_factory=list)  # fields that have no effect
    names: FieldNames = field(default_factory=FieldNames)
    images: list[PromptImage] = field(default_factory=list)  # one for each `images.MARK` in the messages


def to_generation_request(chat: ChatRequest, parsers: ParserSettings) -> GenerationRequest:
    parameters, ignored, calls = replace(chat.parameters), list(chat.ignored), None
    if functions := _callable_functions(chat, parsers):
        style = tool_call_format(parsers.tool_call_parser)
        optional = chat.tool_choice == "auto"
        strict = {name for name, function in functions.items() if function.flag("strict") or not optional}
        parallel = chat.parallel_tool_calls and not chat.tool_name
        calls = ToolCalls(
            _tools(functions, strict, style.syntax, ignored), parsers.tool_call_parser, parallel, optional
        )
        parameters.constraint = _constraint(parameters.constraint, calls, bool(strict), ignored)
        parameters.markers, parameters.stop = [*parameters.markers, *style.markers], [*parameters.stop, *style.stop]
    parameters.thinks, parameters.reasoning_parser = parsers.thinks, parsers.reasoning_parser
    if reasoning := reasoning_format(parameters):
        parameters.markers = [*parameters.markers, *reasoning.markers]
    if reasoning is HARMONY:  # It may call a tool that was not offered, and would then make up the result.
        parameters.stop = [*parameters.stop, CALL]
    return GenerationRequest(
        [_prompt(chat, calls)],
        parameters,
        chat.seed_given,
        chat.n,
        ignored,
        tool_calls=calls,
        names=chat.names,
        include_reasoning=chat.include_reasoning,
    )


def _prompt(chat: ChatRequest, calls: ToolCalls | None) -> ChatPrompt:
    """The arguments of `apply_chat_template`. A model that must call no tool is shown none."""
    variables = chat.template_variables
    if any(key in RESERVED_VARIABLES or key.startswith("return_") for key in variables):
        raise InvalidRequest(
            "`chat_template_kwargs` must be an object of the template's variables", "chat_template_kwargs"
        )
    arguments = {
        **variables,
        "messages": chat.messages,
        "add_generation_prompt": chat.add_generation_prompt and not chat.continue_final_message,
        **({"continue_final_message": True} if chat.continue_final_message else {}),
        **({"tools": chat.tools} if calls else {}),
    }
    try:
        document = checked_text("messages", json.dumps(arguments, ensure_ascii=False))
    except RecursionError:
        raise InvalidRequest("the arguments of a call in `messages` are nested too deeply", "messages") from None
    return ChatPrompt(document, chat.required_variables, bool(calls and calls.parser == GENERAL_PARSER), chat.images)


def read_function(name: str, value: object) -> tuple[str, Fields]:
    """The name and fields in `{"type": "function", "function": {...}}`: a tool or a tool choice."""
    fields = Fields(f"`{name}`", value)
    if (kind := fields.find("type")[1]) not in (None, "function"):
        raise InvalidRequest(f"`{name}.type` must be function, not {show(kind)}", name)
    function = Fields(f"`{name}.function`", fields.find("function")[1])
    called = function.find("name")[1]
    if not (isinstance(called, str) and TOOL_NAME.fullmatch(called)):
        raise InvalidRequest(
            f"`{name}.function.name` must be 1 to 128 letters, digits or `_-.:/`, not {show(called)}", name
        )
    return called, function


def read_functions(tools: object) -> dict[str, Fields]:
    if not isinstance(tools, list) or len(tools) > MAX_TOOLS:
        raise InvalidRequest(f"`tools` must be a list of at most {MAX_TOOLS}, not {show(tools)}", "tools")
    functions = dict(read_function(f"tools[{index}]", tool) for index, tool in enumerate(tools))
    if len(functions) < len(tools):
        raise InvalidRequest("two of `tools` have the same name", "tools")
    return functions


def _callable_functions(chat: ChatRequest, parsers: ParserSettings) -> dict[str, Fields]:
    """The functions that the model may call, by name."""
    tools, name, functions = chat.tools, chat.tool_name, read_functions(chat.tools)
    if name and name not in functions:
        raise InvalidRequest(f"`tool_choice` names {show(name)}, which is not among `tools`", "tool_choice")
    if chat.tool_choice == "required" and not tools:
        raise InvalidRequest("`tool_choice` is required, but there are no `tools`", "tool_choice")
    if chat.tool_choice == "auto" and tools:
        _check_auto(parsers)
    return {} if chat.tool_choice == "none" else {name: functions[name]} if name else functions


def _check_auto(parsers: ParserSettings) -> None:
    if not parsers.auto_tool_choice:
        cause = "option.enable_auto_tool_choice is false"
    elif parsers.tool_call_parser not in TOOL_CALL_FORMATS:
        names = ", ".join(TOOL_CALL_FORMATS)
        cause = f"it is not known how this model writes a call: set option.tool_call_parser to one of {names}"
    else:
        return
    raise InvalidRequest(
        f"`tool_choice` is auto, its default, but {cause}; `required` and a named tool work as it is", "tool_choice"
    )


def _tools(functions: dict[str, Fields], strict: set[str], syntax: Syntax, ignored: list[str]) -> list[Tool]:
    """Only a strict function's arguments are held to its schema."""
    tools, size = [], 0
    for name, function in functions.items():
        types = property_types(function.find("parameters")[1]) if syntax is Syntax.XML else {}
        texts = [key for key, kinds in types.items() if kinds - {"null"} == {"string"}]
        schema = _arguments_schema(name, function, ignored) if name in strict else ANY_OBJECT
        tools.append(Tool(name, schema, texts, [key for key in texts if "null" in types[key]]))
        if (size := size + len(tools[-1].schema)) > MAX_SCHEMA_CHARACTERS:
            raise InvalidRequest(f"the schemas of `tools` pass {MAX_SCHEMA_CHARACTERS} characters in all", "tools")
    return tools


def _arguments_schema(name: str, function: Fields, ignored: list[str]) -> str:
    path = f"tools.{name}.parameters"
    schema = function.find("parameters")[1] or NO_ARGUMENTS
    if not isinstance(schema, dict) or schema.get("type", "object") != "object":
        raise InvalidRequest(f"`{path}` must be the schema of an object", "tools")
    return read_schema(path, {"type": "object", **schema}, ignored)


def _constraint(content: Constraint | None, calls: ToolCalls, strict: bool, ignored: list[str]) -> Constraint | None:
    """Optional calls need no grammar, unless a tool is strict or the content is constrained."""
    if content and calls.optional:
        return replace(content, source=f"{content.source}` or `tools" if strict else content.source, calls=calls)
    ignored += [content.source] if content else []
    return Constraint("tools", calls=calls) if strict else None
