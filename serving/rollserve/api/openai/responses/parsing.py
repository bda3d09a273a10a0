"""Reads a request of the Responses API."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from rollserve_engine.schemas.fields import Fields, checked_text, show
from rollserve_engine.schemas.parameters import MAX_ALTERNATIVES
from rollserve_engine.schemas.rendering import Document, to_json
from rollserve_engine.schemas.request import InvalidRequest

from ..translation import Conversation, Located, Translation, entries, hosted_tool, located, read_tools, schema_format
from .items import is_reference, read_item
from .store import StoredResponse

NAMES = {"max_tokens": "max_output_tokens", "response_format": "text.format", "reasoning_effort": "reasoning.effort"}
LOGPROBS = "message.output_text.logprobs"  # All else that `include` may list is of hosted tools, or is sent anyway.
# The fields that a response repeats, with their defaults.
ECHOED: Document = {
    **dict.fromkeys(("instructions", "max_output_tokens", "max_tool_calls", "previous_response_id", "reasoning")),
    **dict.fromkeys(("prompt_cache_key", "safety_identifier", "user")),
    "metadata": {},
    "parallel_tool_calls": True,
    "temperature": 1.0,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
    "top_logprobs": 0,
    "top_p": 1.0,
    "truncation": "disabled",
}

FindItem = Callable[[str, str], bytes]  # from a stored item's id, and the field that gave it, to its JSON


@dataclass
class ResponseRequest:
    translation: Translation
    input: bytes  # JSON: its own items, with references resolved
    echoed: Document
    store: bool
    stream: bool


def parse(document: Any, history: Sequence[StoredResponse], find_item: FindItem) -> ResponseRequest:
    body, conversation = Fields("the body", document), Conversation("input")
    body.refuse("background", "conversation", "prompt", "context_management")
    body.find("previous_response_id", "max_tool_calls")  # The second counts only the calls of hosted tools.
    if body.find("messages")[1] is not None:
        raise InvalidRequest("`messages` is for /v1/chat/completions; send them as `input`", "messages")
    if body.find("truncation")[1] not in (None, "disabled"):
        raise InvalidRequest("`truncation` must be disabled: leave out the oldest items yourself", "truncation")
    located(body, "prompt_cache_options").refuse("prewarm")
    if (instructions := body.find("instructions")[1]) not in (None, ""):
        conversation.turn("system")
        conversation.add_text(checked_text("instructions", instructions))
    for turn in history:
        for item in (*json.loads(turn.input), *map(json.loads, turn.output)):
            read_item(Located("previous_response_id", item), conversation)
    items = _read_input(body, conversation, find_item)
    if not (items or history or instructions):
        raise InvalidRequest("`input` is required: a string, or a list of items", "input")

    stream, store = bool(body.flag("stream")), body.flag("store") is not False
    fields = {
        "stream": stream,
        "max_tokens": body.integer("max_output_tokens", minimum=1),
        "tools": read_tools(body, _read_function),
        "tool_choice": _read_tool_choice(body),
        "response_format": _read_format(body),
        "reasoning_effort": _read_effort(body),
        **_read_logprobs(body),
    }
    echoed = {name: _echoable(name, document.get(name), default) for name, default in ECHOED.items()}
    translation = Translation.of(body, conversation, fields, NAMES)
    return ResponseRequest(translation, json.dumps(items).encode() if store else b"", echoed, store, stream)


def _echoable(name: str, value: object, default: object) -> object:
    try:
        to_json(value).encode()
    except ValueError:
        raise InvalidRequest(f"`{name}` holds half of a surrogate pair, or a number that is too large", name) from None
    return default if value is None else value


def _read_input(body: Fields, conversation: Conversation, find_item: FindItem) -> list[Document]:
    given = body.find("input")[1]
    if isinstance(given, str):
        given = [{"role": "user", "content": checked_text("input", given)}]
    items = []
    for index, item in enumerate(entries("input", given)):
        value = given[index]
        if is_reference(item):
            value = json.loads(find_item(item.string("id", required=True), item.path))
        read_item(Located(item.path, value), conversation)
        items.append(value)
    return items


def _read_function(tool: Located) -> Document:
    if tool.find("type")[1] != "function":
        raise hosted_tool(tool)
    if tool.find("function")[1] is not None:
        raise tool.error("function", "is for /v1/chat/completions; put `name` and `parameters` in the tool itself")
    return {"description": tool.string("description"), "parameters": tool.find("parameters")[1]}


def _named_function(choice: Located) -> Document:
    if choice.find("type")[1] != "function":
        raise hosted_tool(choice)
    return {"type": "function", "function": {"name": choice.string("name", required=True)}}


def _read_tool_choice(body: Fields) -> object:
    if (given := body.find("tool_choice")[1]) in (None, "none", "auto", "required"):
        return given
    if not isinstance(given, dict):
        problem = f"`tool_choice` must be none, auto, required or an object, not {show(given)}"
        raise InvalidRequest(problem, "tool_choice")
    choice = Located("tool_choice", given)
    if choice.find("type")[1] != "allowed_tools":
        return _named_function(choice)
    tools = list(map(_named_function, entries("tool_choice.tools", choice.find("tools")[1])))
    mode = choice.one_of("mode", "auto", "required")
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools}}


def _read_format(body: Fields) -> Document | None:
    text = located(body, "text")
    text.one_of("verbosity", None, "medium")
    given = text.child("format")
    kind = given.one_of("type", None, "text", "json_object", "json_schema")
    given.find("name", "strict")  # A schema is always enforced.
    wanted = schema_format(given) if kind == "json_schema" else {"type": kind} if kind == "json_object" else None
    body.ignored += [*text.unread(), *given.unread()]
    return wanted


def _read_effort(body: Fields) -> str | None:
    """No summary is made: a reply has the reasoning itself."""
    reasoning = located(body, "reasoning")
    reasoning.one_of("context", None, "auto")  # The chat template decides which turns keep their reasoning.
    reasoning.one_of("mode", None, "standard")
    reasoning.refuse("experimental")
    effort = reasoning.string("effort")
    body.ignored += reasoning.unread()
    return effort or None


def _read_logprobs(body: Fields) -> Document:
    included = body.find("include")[1] or []
    if not isinstance(included, list):
        raise InvalidRequest(f"`include` must be a list, not {show(included)}", "include")
    count = body.integer("top_logprobs", minimum=0, maximum=MAX_ALTERNATIVES)
    return {"logprobs": True, "top_logprobs": count} if count or LOGPROBS in included else {}
