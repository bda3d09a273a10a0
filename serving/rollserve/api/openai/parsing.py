"""Reads OpenAI's completion and chat requests."""

import json
import secrets
import time
from typing import Any, get_args

from rollserve_engine.protocol.generate import Prompt
from rollserve_engine.protocol.sampling_params import SamplingParams
from rollserve_engine.schemas.chat import request as chat
from rollserve_engine.schemas.chat.formats import ParserSettings
from rollserve_engine.schemas.constraints import read_constraint
from rollserve_engine.schemas.fields import Fields, checked_text, show
from rollserve_engine.schemas.openai import renderers
from rollserve_engine.schemas.openai.renderers import ResponseMetadata
from rollserve_engine.schemas.parameters import MAX_ALTERNATIVES, read_parameters
from rollserve_engine.schemas.rendering import Document, Renderer
from rollserve_engine.schemas.request import MAX_INPUTS, GenerationRequest, InvalidRequest

from ...models.model import Model
from ..inference import new_seed, parser_settings
from ..selection import served_names

DEFAULT_MAX_TOKENS = 16
MAX_ARGUMENT_VALUES = 100_000  # so that parsing a tool call's arguments is brief
ROLES = ("system", "developer", "user", "assistant", "tool", "function")


def parse_openai(model: Model, document: object, *, is_chat: bool, json_lines: bool = False) -> Renderer:
    name = Fields("the body", document).text("model") or served_names(model)[0]
    metadata = ResponseMetadata(f"{'chatcmpl' if is_chat else 'cmpl'}-{secrets.token_hex(12)}", int(time.time()), name)
    if is_chat:
        return parse_chat(document, metadata, new_seed(), parser_settings(model.settings), json_lines=json_lines)
    return parse_completion(document, metadata, new_seed(), json_lines=json_lines)


def _read_sampling(body: Fields, max_tokens: int | None, default: int, seed: int) -> tuple[SamplingParams, bool]:
    temperature = body.number("temperature", 1.0, maximum=2)
    parameters, seed_given = read_parameters(body, max_tokens or default, temperature, seed)
    parameters.must_fit, parameters.constraint = max_tokens is not None, read_constraint(body)
    parameters.max_tokens_given = max_tokens is not None
    return parameters, seed_given


def parse_completion(document: object, metadata: ResponseMetadata, seed: int, *, json_lines: bool = False) -> Renderer:
    body = Fields("the body", document)
    body.find("model", "user")
    body.refuse("suffix", "use_beam_search")
    prompts: list[Prompt] = [*body.prompts("prompt")]
    copies = body.integer("n", minimum=1, maximum=MAX_INPUTS) or 1
    if body.integer("best_of", minimum=1) not in (None, copies):
        raise InvalidRequest("`best_of` is supported only when it equals `n`", "best_of")

    max_tokens = body.integer("max_tokens", minimum=1)
    parameters, seed_given = _read_sampling(body, max_tokens, DEFAULT_MAX_TOKENS, seed)
    parameters.alternatives = body.integer("logprobs", minimum=0, maximum=MAX_ALTERNATIVES)
    echo = bool(body.flag("echo"))
    parameters.score_prompt = echo and parameters.alternatives is not None
    stream, usage = body.flag("stream"), bool(body.nested("stream_options").flag("include_usage"))

    request = GenerationRequest(prompts, parameters, seed_given, copies, body.unread())
    if stream:
        return renderers.CompletionStreamRenderer(
            request, metadata, echo=echo, include_usage=usage, json_lines=json_lines
        )
    return renderers.CompletionRenderer(request, metadata, echo=echo)


def parse_chat(
    document: object, metadata: ResponseMetadata, seed: int, parsers: ParserSettings, *, json_lines: bool = False
) -> Renderer:
    body = Fields("the body", document)
    stream, usage = body.flag("stream"), bool(body.nested("stream_options").flag("include_usage"))
    request = chat.to_generation_request(_read_chat(body, seed), parsers)
    if stream:
        return renderers.ChatStreamRenderer(request, metadata, include_usage=usage, json_lines=json_lines)
    return renderers.ChatRenderer(request, metadata)


def _read_chat(body: Fields, seed: int) -> chat.ChatRequest:
    body.find("model", "user", "store", "metadata", "service_tier")
    body.refuse("functions", "audio", "chat_template", "use_beam_search")
    messages = _read_messages(body)
    max_tokens = body.integer("max_completion_tokens", "max_tokens", minimum=1)
    parameters, seed_given = _read_sampling(body, max_tokens, chat.REST_OF_CONTEXT, seed)
    top_logprobs = body.integer("top_logprobs", minimum=0, maximum=MAX_ALTERNATIVES)
    if body.flag("logprobs"):
        parameters.alternatives = top_logprobs or 0
    elif top_logprobs:
        raise InvalidRequest("`top_logprobs` needs `logprobs` to be true", "top_logprobs")
    choice, tool_name = _read_tool_choice(body)
    return chat.ChatRequest(
        messages,
        parameters,
        seed_given,
        n=body.integer("n", minimum=1, maximum=MAX_INPUTS) or 1,
        tools=body.find("tools")[1] or [],
        tool_choice=choice,
        tool_name=tool_name,
        parallel_tool_calls=body.flag("parallel_tool_calls") is not False,
        template_variables=body.find("chat_template_kwargs")[1] or {},
        add_generation_prompt=body.flag("add_generation_prompt") is not False,
        continue_final_message=bool(body.flag("continue_final_message")),
        ignored=body.unread(),  # last, when all the others have been read
    )


def _read_tool_choice(body: Fields) -> tuple[chat.ToolChoice, str | None]:
    choice: Any = body.find("tool_choice")[1] or "auto"
    if isinstance(choice, dict):
        return "required", chat.read_function("tool_choice", choice)[0]
    if choice in get_args(chat.ToolChoice):
        return choice, None
    raise InvalidRequest(f"`tool_choice` must be none, auto, required or a function, not {show(choice)}", "tool_choice")


def _read_messages(body: Fields) -> list[Document]:
    messages = body.find("messages")[1]
    if not isinstance(messages, list) or not 0 < len(messages) <= chat.MAX_MESSAGES:
        example = '[{"role": "user", "content": "Hello"}]'
        raise InvalidRequest(f"`messages` must be a list of 1 to {chat.MAX_MESSAGES}, such as {example}", "messages")
    return [_read_message(f"messages[{index}]", message) for index, message in enumerate(messages)]


def _read_message(name: str, value: object) -> Document:
    fields = Fields(f"`{name}`", value)
    role = fields.find("role")[1]
    if role not in ROLES:
        raise InvalidRequest(f"`{name}.role` must be one of {', '.join(ROLES)}, not {show(role)}", "messages")
    content, calls = fields.find("content")[1], fields.find("tool_calls")[1]
    if content is None and not calls:
        raise InvalidRequest(f"`{name}` has no `content`", "messages")
    extras = {key: text for key in ("name", "tool_call_id", "reasoning_content") if (text := fields.find(key)[1])}
    message = {"role": "system" if role == "developer" else role, "content": _read_content(f"{name}.content", content)}
    return message | extras | ({"tool_calls": _read_tool_calls(f"{name}.tool_calls", calls)} if calls else {})


def _read_content(name: str, content: object) -> str:
    if isinstance(content, list):
        parts = [Fields(f"`{name}[{index}]`", part) for index, part in enumerate(content)]
        if others := [kind for part in parts if (kind := part.text("type")) != "text"]:
            raise InvalidRequest(f"`{name}` has a part of type {show(others[0])}; only text is supported", name)
        return "\n".join(_read_content(name, part.find("text")[1]) for part in parts)
    return "" if content in ("", None) else checked_text(name, content)


def _read_tool_calls(name: str, calls: object) -> list[Document]:
    """OpenAI's arguments are JSON in a string, and templates want the object."""
    if not isinstance(calls, list) or len(calls) > chat.MAX_TOOLS:
        raise InvalidRequest(f"`{name}` must be a list of at most {chat.MAX_TOOLS}, not {show(calls)}", "messages")
    read = []
    for index, call in enumerate(calls):
        called, function = chat.read_function(f"{name}[{index}]", call)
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
