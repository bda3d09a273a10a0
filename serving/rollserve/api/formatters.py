"""Fits a user's formatters to a route with a fixed schema. What cannot be fitted is refused, and never goes around."""

from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any

from rollserve_engine.protocol.invoke import ReplyFormat
from rollserve_engine.schemas.body import PROMPT_FIELDS
from rollserve_engine.schemas.fields import checked_text
from rollserve_engine.schemas.openai.renderers import ChatRenderer, CompletionRenderer
from rollserve_engine.schemas.parameters import LENGTH_FIELDS
from rollserve_engine.schemas.rendering import Document, PassthroughRenderer, Renderer

from ..errors import InvalidInput
from .blocks import BlockRenderer

FRAMING = ("stream", "stream_options")
DJL_ONLY = ("details", "decoder_input_details", "return_full_text", "output_formatter")  # They shape DJL's reply.


def _prompt_field(document: Document) -> str | None:
    return next((name for name in PROMPT_FIELDS if document.get(name) is not None), None)


def _as_completion(document: Document) -> Document:
    """DJL's request in OpenAI's words. It is greedy unless it asks to sample."""
    fields = {name: value for name, value in (document.get("parameters") or {}).items() if name not in DJL_ONLY}
    do_sample, length = fields.pop("do_sample", None), fields.pop("max_new_tokens", None)
    if do_sample is False or fields.get("temperature") is None:
        fields["temperature"] = 1.0 if do_sample else 0.0
    if length is not None:
        fields["max_tokens"] = length
    return fields | {"prompt": document["inputs"], "adapters": document.get("adapters")}


def _with_length(fields: Any, asked: Any) -> Any:
    if not (isinstance(fields, dict) and isinstance(asked, dict)) or fields.keys() & set(LENGTH_FIELDS):
        return fields
    return fields | {name: asked[name] for name in LENGTH_FIELDS if name in asked}


async def parse_reformatted(
    parse: Callable[[object], Awaitable[Renderer]], asked: Any, document: Document
) -> tuple[Renderer, Document]:
    """The input formatter decides what is generated, in any schema. The client decides how the reply is framed.

    Gives the body that was parsed, too.
    """
    asked = asked if isinstance(asked, dict) else {}
    given, wanted = _prompt_field(document), _prompt_field(asked)
    translated = None not in (given, wanted) and given != wanted
    if translated and (given == "messages" or wanted == "inputs"):
        raise InvalidInput(
            f"the model's input formatter gave `{given}`, which this route cannot answer; use /invocations", wanted
        )
    if translated and given == "inputs":
        document = _as_completion(document)
    body = {name: value for name, value in document.items() if name not in FRAMING}
    # What the formatter says nothing about is dropped, as in DJL, but for the client's bound on the length.
    body |= {name: asked[name] for name in [*FRAMING, *({"model"} - body.keys())] if name in asked}
    if "inputs" in body:
        body["parameters"] = _with_length(body.get("parameters") or {}, asked.get("parameters"))
    else:
        body = _with_length(body, asked)
    if not (translated and wanted == "messages"):
        return await parse(body), body
    prompt = body.pop("prompt")
    is_one = isinstance(prompt, list) and len(prompt) == 1
    text = checked_text("the input formatter's text", prompt[0] if is_one else prompt)
    renderer = await parse(body | {"messages": [{"role": "user", "content": text}]})
    # The formatter has applied the chat template, or wants none.
    renderer.request = replace(renderer.request, prompts=[text])
    return renderer, body


def _refuse_unformatted(renderer: Renderer, document: Document, formats_openai: bool) -> None:
    """A formatter of tokens writes the whole reply. DJL sends that at the chat route too, and lacks the others."""
    fits = isinstance(renderer, CompletionRenderer if formats_openai else ChatRenderer)
    if not fits or (isinstance(renderer, BlockRenderer) and not formats_openai):
        raise InvalidInput(
            "the model has an output formatter, whose replies do not fit this route; "
            "use /invocations or /v1/chat/completions"
        )
    request = renderer.request
    unsupported = {
        "n": request.copies > 1,
        "prompt": len(request.prompts) > 1,
        "logprobs": formats_openai and request.parameters.alternatives is not None,  # They would spell the old text.
        "echo": document.get("echo"),
    }
    if name := next((name for name, asked in unsupported.items() if asked), None):
        raise InvalidInput(f"this `{name}` is not supported, since the model has an output formatter", name)


def formatted_reply(
    renderer: Renderer, document: Document, content_type: str | None, *, strict: bool, formats_openai: bool
) -> tuple[Renderer, ReplyFormat]:
    """The renderer for an output formatter's text, and the reply that the worker is to show the formatter."""
    if strict:
        _refuse_unformatted(renderer, document, formats_openai)
    request, stream = renderer.request, document.get("stream")
    if request.copies > 1 and document.get("inputs") is not None:  # It sees one text at a time, so none is the best.
        raise InvalidInput("`n` and `best_of` must be 1, since the model has an output formatter", "n")
    if not request.parameters.max_new_tokens:
        raise InvalidInput("`max_tokens` must be at least 1, since the model has an output formatter", "max_tokens")
    stream = (document.get("parameters") or {}).get("stream") if stream is None else stream
    options = document.get("stream_options")
    reply = ReplyFormat(
        is_chat=isinstance(renderer, ChatRenderer),
        streams=renderer.streams if strict else bool(stream),
        events=strict and renderer.streams,
        include_usage=isinstance(options, dict) and options.get("include_usage") is True,
        model=str(document.get("model") or "lmi"),
        tool_calls=request.tool_calls,
        thinks=request.parameters.thinks,
        reasoning_parser=request.parameters.reasoning_parser,
        include_reasoning=request.include_reasoning,
        system_fingerprint=renderer.metadata.system_fingerprint if isinstance(renderer, CompletionRenderer) else None,
    )
    if isinstance(renderer, BlockRenderer):
        renderer.is_formatted = True
        return renderer, reply
    streams = renderer.streams if strict else stream is not False
    return PassthroughRenderer(request, content_type or renderer.content_type, streams), reply
