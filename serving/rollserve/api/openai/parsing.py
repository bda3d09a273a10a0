"""Reads OpenAI's completion and chat requests."""

import hashlib
import secrets
import time
from functools import lru_cache
from importlib.metadata import version
from typing import Any, get_args

from rollserve_engine.protocol.generate import FieldNames, Prompt
from rollserve_engine.protocol.sampling_params import SamplingParams
from rollserve_engine.schemas.chat import request as chat
from rollserve_engine.schemas.chat.formats import REASONING_FORMATS
from rollserve_engine.schemas.chat.parser_settings import ParserSettings
from rollserve_engine.schemas.constraints import read_constraint
from rollserve_engine.schemas.fields import Fields, show
from rollserve_engine.schemas.openai import renderers
from rollserve_engine.schemas.openai.renderers import ResponseMetadata
from rollserve_engine.schemas.parameters import LENGTH_FIELDS, MAX_ALTERNATIVES, NO_LENGTH, read_rolling_parameters
from rollserve_engine.schemas.rendering import Renderer
from rollserve_engine.schemas.request import MAX_INPUTS, GenerationRequest, InvalidRequest
from rollserve_engine.schemas.unsupported import refuse_unread

from ...models.model import Model
from ..inference import new_seed
from ..selection import served_names
from .messages import read_messages

DEFAULT_MAX_TOKENS = 16
LENGTHS = LENGTH_FIELDS[::-1]  # OpenAI's own names win.
NO_BEARING = ("model", "user", "safety_identifier", "store", "metadata", "service_tier")


def parse_openai(model: Model, document: object, *, is_chat: bool, json_lines: bool = False) -> Renderer:
    name = Fields("the body", document).text("model") or served_names(model)[0]
    id, settings = f"{'chatcmpl' if is_chat else 'cmpl'}-{secrets.token_hex(12)}", model.settings
    precision = settings.dtype, settings.rounds_to, settings.kv_cache_dtype
    fingerprint = _fingerprint(model.title, settings.model_id, settings.revision, *precision)
    metadata = ResponseMetadata(id, int(time.time()), name, fingerprint)
    if is_chat:
        return parse_chat(document, metadata, new_seed(), model.parsers, json_lines=json_lines)
    return parse_completion(document, metadata, new_seed(), json_lines=json_lines)


@lru_cache
def _fingerprint(*settings: str | None) -> str:
    """It changes with the release, and with the settings under which a seed would give another text."""
    return "fp_" + hashlib.blake2b(repr((version("rollserve"), *settings)).encode(), digest_size=5).hexdigest()


def _read_sampling(body: Fields, max_tokens: int | None, default: int, seed: int) -> tuple[SamplingParams, bool]:
    temperature = body.number("temperature", 1.0, maximum=2)
    if body.flag("do_sample") is False:
        temperature = 0.0
    length = default if max_tokens is None else max_tokens
    parameters, seed_given = read_rolling_parameters(body, length, temperature, seed)
    parameters.must_fit, parameters.constraint = max_tokens is not None, read_constraint(body)
    parameters.max_tokens_given = max_tokens is not None
    return parameters, seed_given


def _read_copies(body: Fields) -> int:
    copies = body.integer("n", minimum=1, maximum=MAX_INPUTS) or 1
    if body.integer("best_of", minimum=1) not in (None, copies):
        raise InvalidRequest("`best_of` is supported only when it equals `n`", "best_of")
    return copies


def _read_stream(body: Fields) -> tuple[bool, bool]:
    """Whether to stream, and whether to end with the usage."""
    options = body.nested("stream_options")
    usage = bool(options.flag("include_usage"))
    body.ignored += [f"stream_options.{name}" for name in options.unread()]
    return bool(body.flag("stream")), usage


def _finish(body: Fields) -> tuple[list[str], FieldNames]:
    """Once all else is read: the fields that have no effect, and the names for errors to use."""
    body.find(*NO_BEARING)
    length = next((name for name in LENGTHS if body.find(name)[1] is not None), "max_tokens")
    refuse_unread(body)
    return body.unread(), FieldNames(length, body.find("truncate_prompt_tokens", "truncate")[0], "echo")


def parse_completion(document: object, metadata: ResponseMetadata, seed: int, *, json_lines: bool = False) -> Renderer:
    body = Fields("the body", document)
    prompts: list[Prompt] = [*body.prompts("prompt")]
    copies = _read_copies(body)
    max_tokens = body.integer(*LENGTHS, minimum=0, unset=NO_LENGTH)
    parameters, seed_given = _read_sampling(body, max_tokens, DEFAULT_MAX_TOKENS, seed)
    parameters.alternatives = body.integer("logprobs", minimum=0, maximum=MAX_ALTERNATIVES)
    echo = bool(body.flag("echo"))
    parameters.score_prompt = echo and parameters.alternatives is not None
    stream, usage = _read_stream(body)

    ignored, names = _finish(body)
    request = GenerationRequest(prompts, parameters, seed_given, copies, ignored, names=names)
    if stream:
        return renderers.CompletionStreamRenderer(
            request, metadata, echo=echo, include_usage=usage, json_lines=json_lines
        )
    return renderers.CompletionRenderer(request, metadata, echo=echo)


def parse_chat(
    document: object, metadata: ResponseMetadata, seed: int, parsers: ParserSettings, *, json_lines: bool = False
) -> Renderer:
    body = Fields("the body", document)
    stream, usage = _read_stream(body)
    request = chat.to_generation_request(_read_chat(body, seed, parsers), parsers)
    if stream:
        return renderers.ChatStreamRenderer(request, metadata, include_usage=usage, json_lines=json_lines)
    return renderers.ChatRenderer(request, metadata)


def _read_chat(body: Fields, seed: int, parsers: ParserSettings) -> chat.ChatRequest:
    messages, images = read_messages(body)
    max_tokens = body.integer(*LENGTHS, minimum=1, unset=NO_LENGTH)
    parameters, seed_given = _read_sampling(body, max_tokens, chat.REST_OF_CONTEXT, seed)
    top_logprobs = body.integer("top_logprobs", minimum=0, maximum=MAX_ALTERNATIVES)
    if body.flag("logprobs"):
        parameters.alternatives = top_logprobs or 0
    elif top_logprobs:
        raise InvalidRequest("`top_logprobs` needs `logprobs` to be true", "top_logprobs")
    request = chat.ChatRequest(
        messages,
        parameters,
        seed_given,
        n=_read_copies(body),
        tools=body.find("tools")[1] or [],
        parallel_tool_calls=body.flag("parallel_tool_calls") is not False,
        add_generation_prompt=body.flag("add_generation_prompt") is not False,
        continue_final_message=bool(body.flag("continue_final_message")),
        include_reasoning=body.flag("include_reasoning") is not False,
        images=images,
    )
    _read_tool_choice(body, request)
    _read_template_variables(body, request, parsers)
    ignored, request.names = _finish(body)
    request.ignored += ignored
    return request


def _read_template_variables(body: Fields, request: chat.ChatRequest, parsers: ParserSettings) -> None:
    """As in vLLM, `documents` and `reasoning_effort` are for the chat template."""
    given, variables = body.find("chat_template_kwargs")[1] or {}, request.template_variables
    if not isinstance(given, dict):
        raise InvalidRequest(f"`chat_template_kwargs` must be an object, not {show(given)}", "chat_template_kwargs")
    if documents := body.find("documents")[1]:
        variables["documents"] = documents
        request.required_variables.append("documents")
    if effort := body.text("reasoning_effort"):
        variables |= {"reasoning_effort": effort, "enable_thinking": effort != "none"}
        # Clients send it to any model, and it cannot bear on one that never thinks.
        if style := REASONING_FORMATS.get(parsers.reasoning_parser or ""):
            if style.efforts and effort not in style.efforts:
                problem = f"`reasoning_effort` must be one of {', '.join(style.efforts)} here, not {show(effort)}"
                raise InvalidRequest(problem, "reasoning_effort")
            (request.ignored if parsers.ignores_effort else request.required_variables).append("reasoning_effort")
    variables |= given


def _read_tool_choice(body: Fields, request: chat.ChatRequest) -> None:
    choice: Any = body.find("tool_choice")[1] or "auto"
    if choice in get_args(chat.ToolChoice):
        request.tool_choice = choice
    elif isinstance(choice, str):  # TGI takes a tool's bare name.
        request.tool_choice, request.tool_name = "required", choice
    elif isinstance(choice, dict) and choice.get("type") == "allowed_tools":
        _allow_tools(Fields("`tool_choice.allowed_tools`", choice.get("allowed_tools")), request)
    else:
        request.tool_choice, request.tool_name = "required", chat.read_function("tool_choice", choice)[0]


def _allow_tools(allowed: Fields, request: chat.ChatRequest) -> None:
    """The model is shown only the tools that it may call."""
    mode, listed = allowed.find("mode")[1], allowed.find("tools")[1]
    if mode not in ("auto", "required") or not isinstance(listed, list):
        raise InvalidRequest(
            "`tool_choice.allowed_tools` needs `tools`, and a `mode` of auto or required", "tool_choice"
        )
    wanted = {chat.read_function("tool_choice.allowed_tools.tools", tool)[0] for tool in listed}
    names = list(chat.read_functions(request.tools))
    if unknown := wanted.difference(names):
        raise InvalidRequest(f"`tool_choice` names {show(min(unknown))}, which is not among `tools`", "tool_choice")
    request.tool_choice = mode
    request.tools = [tool for name, tool in zip(names, request.tools, strict=True) if name in wanted]
