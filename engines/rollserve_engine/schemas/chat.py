"""OpenAI's chat completions: the request, the reply, and the stream."""

import json
import secrets
from functools import cached_property

from ..protocol.generate import ChatPrompt, GeneratedToken, ScoredToken
from .constraints import read_constraint
from .conventions import END_THINK, NO_PARSERS, THINK, ParserSettings, call_style
from .fields import Fields, checked_text, show
from .message_parts import Splitter
from .openai import FINISH_REASONS, Completion, CompletionStream, Identity
from .parameters import MAX_ALTERNATIVES, read_parameters
from .rendering import Document, Renderer
from .request import MAX_INPUTS, GenerationRequest, InvalidRequest
from .tool_calls import ToolCall
from .tools import ToolChoice, read_earlier_calls, read_tool_choice

REST_OF_CONTEXT = 1 << 30
MAX_MESSAGES = 10_000
ROLES = ("system", "developer", "user", "assistant", "tool", "function")
# Arguments of `apply_chat_template` itself, which a template's variables must not stand in for.
RESERVED_VARIABLES = {
    *("chat_template", "messages", "conversation", "tokenize", "padding", "truncation", "max_length", "self"),
    *("tokenizer_kwargs", "add_generation_prompt", "continue_final_message", "tools"),
}


def _read_content(name: str, content: object) -> str:
    if isinstance(content, list):
        parts = [Fields(f"`{name}[{index}]`", part) for index, part in enumerate(content)]
        if others := [kind for part in parts if (kind := part.text("type")) != "text"]:
            raise InvalidRequest(f"`{name}` has a part of type {show(others[0])}; only text is supported", name)
        return "\n".join(_read_content(name, part.find("text")[1]) for part in parts)
    return "" if content in ("", None) else checked_text(name, content)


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
    return message | extras | ({"tool_calls": read_earlier_calls(f"{name}.tool_calls", calls)} if calls else {})


def _read_chat(body: Fields, offer: ToolChoice | None) -> ChatPrompt:
    messages = body.find("messages")[1]
    if not isinstance(messages, list) or not 0 < len(messages) <= MAX_MESSAGES:
        example = '[{"role": "user", "content": "Hello"}]'
        raise InvalidRequest(f"`messages` must be a list of 1 to {MAX_MESSAGES}, such as {example}", "messages")
    variables = body.find("chat_template_kwargs")[1] or {}
    if not isinstance(variables, dict) or any(
        key in RESERVED_VARIABLES or key.startswith("return_") for key in variables
    ):
        raise InvalidRequest(
            "`chat_template_kwargs` must be an object of the template's variables", "chat_template_kwargs"
        )
    continues = bool(body.flag("continue_final_message"))
    arguments = {
        **variables,
        "messages": [_read_message(f"messages[{index}]", message) for index, message in enumerate(messages)],
        "add_generation_prompt": body.flag("add_generation_prompt") is not False and not continues,
        **({"continue_final_message": True} if continues else {}),
        **({"tools": offer.tools} if offer else {}),
    }
    try:
        return ChatPrompt(checked_text("messages", json.dumps(arguments, ensure_ascii=False)))
    except RecursionError:
        raise InvalidRequest("the arguments of a call in `messages` are nested too deeply", "messages") from None


def parse_chat(
    document: object,
    identity: Identity,
    fallback_seed: int,
    *,
    bare_lines: bool = False,
    conventions: ParserSettings = NO_PARSERS,
) -> Renderer:
    body = Fields("the body", document)
    body.find("model", "user", "store", "metadata", "service_tier")
    body.refuse("functions", "audio", "chat_template", "use_beam_search")
    offer = read_tool_choice(body, conventions)
    prompt = _read_chat(body, offer)

    max_tokens = body.integer("max_completion_tokens", "max_tokens", minimum=1)
    temperature = body.number("temperature", 1.0, maximum=2)
    parameters, seed_given = read_parameters(body, max_tokens or REST_OF_CONTEXT, temperature, fallback_seed)
    parameters.must_fit = max_tokens is not None
    parameters.constraint = read_constraint(body)
    if offer:
        parameters.constraint = offer.constrain(parameters.constraint, body.ignored)
        parameters.markers += offer.markers
    if conventions.thinks:
        parameters.thinks = True
        parameters.markers += [THINK, END_THINK]
    rivals = body.integer("top_logprobs", minimum=0, maximum=MAX_ALTERNATIVES)
    if body.flag("logprobs"):
        parameters.alternatives = rivals or 0
    elif rivals:
        raise InvalidRequest("`top_logprobs` needs `logprobs` to be true", "top_logprobs")
    copies = body.integer("n", minimum=1, maximum=MAX_INPUTS) or 1
    stream, include_usage = body.flag("stream"), body.nested("stream_options").flag("include_usage")

    request = GenerationRequest([prompt], parameters, seed_given, copies, body.unread())
    reply = (
        ChatStream(request, identity, include_usage=bool(include_usage), bare_lines=bare_lines)
        if stream
        else ChatReply(request, identity)
    )
    reply.offer = offer
    return reply


def _scored(token: ScoredToken) -> Document:
    return {"token": token.text, "logprob": token.logprob, "bytes": list(token.text.encode())}


class ChatReply(Completion):
    kind = "chat.completion"
    offer: ToolChoice | None = None

    @cached_property
    def _splitters(self) -> list[Splitter]:
        """Empty if all of the text is content."""
        thinks = self.request.parameters.thinks
        if not (self.offer or thinks):
            return []
        return [Splitter(self.offer, thinks=thinks, opened=output.thinking) for output in self.outputs]

    def _parted(self, splitter: Splitter, text: str, last: bool) -> Document:
        parts = splitter.push(text, last=last)
        message: Document = {"content": parts.content or (None if parts.calls else "")}
        if parts.reasoning:
            message["reasoning_content"] = parts.reasoning
        if parts.calls:
            message["tool_calls"] = [self._call(index, call) for index, call in enumerate(parts.calls)]
        return message

    def _call(self, index: int, call: ToolCall) -> Document:
        short = self.offer and call_style(self.offer.parser).short_ids
        id = secrets.token_hex(5)[:9] if short else f"call_{secrets.token_hex(12)}"
        return ({"index": index} if self.streams else {}) | {"id": id, "type": "function", "function": call._asdict()}

    def _choice(self, index: int, tokens: list[GeneratedToken], *, first: bool) -> Document:
        text, reason = "".join(token.text for token in tokens), FINISH_REASONS[tokens[-1].finish_reason]
        message = {"role": "assistant", "content": text} if first else {"content": text}
        if self._splitters:
            message |= self._parted(self._splitters[index], text, reason is not None)
            reason = "tool_calls" if reason == "stop" and "tool_calls" in message else reason
        logprobs = None
        if self.request.parameters.alternatives is not None:
            scored = [token.scored for token in tokens if token.scored]
            logprobs = {"content": [_scored(t) | {"top_logprobs": list(map(_scored, t.alternatives))} for t in scored]}
        return {
            "index": index,
            "delta" if self.streams else "message": message,
            "logprobs": logprobs,
            "finish_reason": reason,
        }


class ChatStream(ChatReply, CompletionStream):
    kind = "chat.completion.chunk"
