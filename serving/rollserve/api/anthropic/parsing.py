"""Reads a request of the Messages API."""

import json
from dataclasses import dataclass

from rollserve_engine.schemas.chat.formats import REASONING_FORMATS
from rollserve_engine.schemas.chat.parser_settings import ParserSettings
from rollserve_engine.schemas.fields import Fields, show
from rollserve_engine.schemas.rendering import Document
from rollserve_engine.schemas.request import InvalidRequest

from ..openai.translation import Located, Translation, entries, hosted_tool, located, read_tools, schema_format
from .messages import read_messages

NAMES = {"response_format": "output_config.format"}
NO_BEARING = ("cache_control", "diagnostics", "inference_geo", "speed", "user_profile_id", "workspace_id")
TOOL_CHOICES = {None: None, "auto": "auto", "any": "required", "none": "none"}
EFFORTS = {"low": "low", "medium": "medium", "high": "high", "xhigh": "high", "max": "high"}


@dataclass
class MessageRequest:
    translation: Translation
    max_tokens: int | None
    stream: bool


def parse(document: object, parsers: ParserSettings) -> MessageRequest:
    body = Fields("the body", document)
    body.refuse("container", "mcp_servers", "compaction", "thread")
    body.find(*NO_BEARING)
    located(body, "resumption").one_of("type", None, "disabled")
    _refuse_edits(located(body, "context_management"))
    conversation, output = read_messages(body), located(body, "output_config")
    max_tokens, stream = body.integer("max_tokens", minimum=0), bool(body.flag("stream"))
    fields = {
        "stream": stream,
        "max_tokens": 1 if max_tokens == 0 else max_tokens,  # A chat takes no 0, which asks only to fill the cache.
        "user": located(body, "metadata").string("user_id") or None,
        "tools": read_tools(body, _read_function),
        "response_format": _read_format(body, output),
        **_read_tool_choice(located(body, "tool_choice")),
        **_read_thinking(body, output, parsers),
    }
    output.refuse("task_budget")
    body.ignored += output.unread()
    translation = Translation.of(body, conversation, fields, NAMES)
    _continue_last_message(translation.document)
    return MessageRequest(translation, max_tokens, stream)


def _continue_last_message(document: Document) -> None:
    """A conversation that ends with the assistant's text asks for the rest of it."""
    *earlier, last = document["messages"]
    if last["role"] == "assistant" and "tool_calls" not in last:
        if last["content"]:
            document["continue_final_message"] = True
        elif earlier:
            document["messages"] = earlier


def _refuse_edits(management: Located) -> None:
    for edit in entries("context_management.edits", management.find("edits")[1]):
        if not (edit.string("type").startswith("clear_thinking") and edit.find("keep")[1] in ("all", {"type": "all"})):
            raise InvalidRequest("`context_management` is not supported, unless it keeps all", "context_management")


def _read_function(tool: Located) -> Document:
    if tool.find("type")[1] not in (None, "custom"):
        raise hosted_tool(tool)
    tool.find("cache_control", "eager_input_streaming")  # Prefixes are cached, and arguments streamed, anyway.
    description = tool.string("description")
    if examples := tool.find("input_examples")[1]:
        description = f"{description}\nExamples of input: {json.dumps(examples, ensure_ascii=False)}".lstrip()
    return {"description": description, "parameters": tool.find("input_schema")[1]}


def _read_tool_choice(choice: Located) -> Document:
    kind = choice.one_of("type", *TOOL_CHOICES, "tool")
    parallel = {"parallel_tool_calls": False} if choice.flag("disable_parallel_tool_use") else {}
    if kind == "tool":
        return {"tool_choice": {"type": "function", "function": {"name": choice.string("name", required=True)}}}
    return {"tool_choice": TOOL_CHOICES[kind], **parallel}


def _read_format(body: Fields, output: Located) -> Document | None:
    older = located(body, "output_format")
    given = output.child("format") if output.find("format")[1] else older
    if not given.rest():
        return None
    given.one_of("type", "json_schema")
    return schema_format(given)


def _read_thinking(body: Fields, output: Located, parsers: ParserSettings) -> Document:
    """A model thinks only if it is asked to. If it cannot help it, its thinking is left out of the reply."""
    thinking, variables = located(body, "thinking"), dict[str, object]()
    wanted = thinking.one_of("type", None, "enabled", "adaptive", "disabled") in ("enabled", "adaptive")
    shown = thinking.one_of("display", None, "summarized", "omitted") != "omitted"
    body.ignored += thinking.unread() if parsers.thinks else ["thinking"] * wanted
    if style := REASONING_FORMATS.get(parsers.reasoning_parser or ""):
        variables["enable_thinking"] = wanted
        if style.efforts and (effort := output.one_of("effort", None, *EFFORTS)):
            variables["reasoning_effort"] = EFFORTS[effort]
    given = body.find("chat_template_kwargs")[1] or {}
    if not isinstance(given, dict):
        raise InvalidRequest(f"`chat_template_kwargs` must be an object, not {show(given)}", "chat_template_kwargs")
    return {"chat_template_kwargs": variables | given, "include_reasoning": (wanted and shown) or not style}
