"""Calls a user's output formatter, token by token, with whichever of DJL's signatures it was written for."""

import inspect
import json
import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from ..protocol.generate import GeneratedToken, ScoredToken, Tokenized
from ..protocol.invoke import ReplyFormat
from ..protocol.sampling_params import SamplingParams
from ..schemas.openai import renderers as openai
from ..schemas.request import GenerationRequest
from .djl.outputs import compact_json
from .djl.request_io import TextGenerationOutput, TextInput, Token
from .input_formatting import first_annotation

log = logging.getLogger(__name__)

LEGACY_PARAMETERS = 5
# vLLM's objects have these attributes even where the JSON leaves them out.
OPTIONAL_FIELDS = ("role", "content", "reasoning_content", "tool_calls", "stop_reason", "usage")
SSE_FIELDS = ("data:", "event:", "id:", ":")
Formatter = Callable[..., Any]


def _token(token: GeneratedToken | ScoredToken) -> Token:
    return Token(token.token_id, token.text, token.logprob, token.special or None)


def _checked(text: Any) -> str:
    if isinstance(text, bytes | bytearray):
        return text.decode()
    if not isinstance(text, str | None):
        raise TypeError(f"the output formatter must return a str, not {type(text).__name__}")
    return text or ""


class FormatterSession(ABC):
    """One generated text on its way through the formatter."""

    def __init__(self, formatter: Formatter, request: TextInput, reply: ReplyFormat, prompt_ids: list[int]) -> None:
        self._formatter, self._reply, self._prompt_ids = formatter, reply, prompt_ids
        request.input_ids = prompt_ids
        self.output = TextGenerationOutput(request.request_id or 0, request)
        self._sequence = self.output.sequences[0]

    def score_prompt(self, tokens: list[ScoredToken]) -> None:
        self.output.prompt_tokens_details += map(_token, tokens)

    def push(self, token: GeneratedToken) -> str:
        sequence = self._sequence
        sequence.tokens.append(_token(token))
        sequence.tokens[-1].request_id = self.output.request_id
        sequence.cumulative_log_prob += token.logprob
        sequence.finish_reason, self.output.finished = token.finish_reason, bool(token.finish_reason)
        if token.scored:
            sequence.top_tokens.append(list(map(_token, token.scored.alternatives)))
        return self._format(token)

    @abstractmethod
    def _format(self, token: GeneratedToken) -> str: ...


class RequestOutputSession(FormatterSession):
    """Later releases of DJL: the formatter gets a `RequestOutput`."""

    def __init__(self, *arguments: Any, gives_index: bool) -> None:
        super().__init__(*arguments)
        self._sequence.gives_index = gives_index

    def _format(self, token: GeneratedToken) -> str:
        return _checked(self._formatter(self.output))


class LegacyTokenSession(FormatterSession):
    """DJL 0.26 to 0.28: the formatter gets the token and four or five more arguments."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._token_dicts: list[dict[str, Any]] = []

    def _format(self, token: GeneratedToken) -> str:
        tokens, request, last = self._sequence.tokens, self.output.input, self.output.finished
        details = {}
        if request.parameters.get("details"):
            self._token_dicts.append(tokens[-1].as_tgi_dict() if request.tgi_compat else tokens[-1].as_dict())
            details = {
                "finish_reason": token.finish_reason,
                "tokens": list(self._token_dicts),
                "generated_tokens": len(tokens),
                "inputs": request.input_text,
                "parameters": request.parameters,
                "prompt_tokens": len(self._prompt_ids),
            }
        lead = request.input_text if request.parameters.get("return_full_text") else ""
        text = lead + "".join(token.text for token in tokens) if last else ""
        arguments = (tokens[-1], len(tokens) == 1, last, details, text, self.output.request_id)
        return _checked(self._formatter(*arguments[: len(inspect.signature(self._formatter).parameters)]))


class AttrDict(dict[str, Any]):
    """Stands in for vLLM's pydantic response objects."""

    def __getattr__(self, name: str) -> Any:
        if name in self or name in OPTIONAL_FIELDS:
            return self.get(name)
        raise AttributeError(name)

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value

    def __delattr__(self, name: str) -> None:
        del self[name]

    def __setitem__(self, name: str, value: Any) -> None:
        """A formatter that was written for completions must not leave a chat's text as it was."""
        message = self.get("message", self.get("delta")) if name == "text" else None
        if isinstance(message, dict):
            message["content"] = value
        else:
            super().__setitem__(name, value)

    def model_copy(self, *, update: dict[str, Any] | None = None, **_: Any) -> Any:
        copy = json.loads(self.model_dump_json(), object_hook=AttrDict)
        for name, value in (update or {}).items():
            copy[name] = value
        return copy

    def model_dump(self, **_: Any) -> Any:
        return json.loads(self.model_dump_json())

    def model_dump_json(self, **_: Any) -> str:
        return compact_json(self)


class OpenAiResponseSession(FormatterSession):
    """DJL's async mode: the formatter gets OpenAI's reply, or each event of its stream."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        reply, kind = self._reply, "chatcmpl" if self._reply.is_chat else "cmpl"
        metadata = openai.ResponseMetadata(
            f"{kind}-{self.output.input.client_request_id}", int(time.time()), reply.model, reply.system_fingerprint
        )
        sampling = SamplingParams(1, thinks=reply.thinks, reasoning_parser=reply.reasoning_parser)
        request = GenerationRequest(
            [""], sampling, tool_calls=reply.tool_calls, include_reasoning=reply.include_reasoning
        )
        self._renderer: openai.CompletionRenderer
        if reply.streams:
            streamed = openai.ChatStreamRenderer if reply.is_chat else openai.CompletionStreamRenderer
            self._renderer = streamed(request, metadata, include_usage=reply.include_usage)
        else:
            self._renderer = (openai.ChatRenderer if reply.is_chat else openai.CompletionRenderer)(request, metadata)
        self._held = self._renderer.feed(0, Tokenized(0, [self._prompt_ids], [None], reply.thinking))
        self._takes_objects = False

    def _format(self, token: GeneratedToken) -> str:
        renderer, held, self._held = self._renderer, self._held, ""
        text = held + renderer.feed(0, token) + (renderer.end() if token.finish_reason else "")
        if renderer.streams:
            return "".join(self._frame(self._format_event(f"{event}\n\n")) for event in text.split("\n\n") if event)
        return text and self._frame(self._formatter(json.loads(text, object_hook=AttrDict)))

    def _format_event(self, event: str) -> Any:
        """DJL passes the event's text. A formatter that cannot take text gets the chunk, as it gets a whole reply."""
        if not self._takes_objects:
            try:
                return self._formatter(event)
            except (AttributeError, TypeError):
                if "[DONE]" in event[:12]:
                    raise
                self._takes_objects = True
        data = event.removeprefix("data: ")
        chunk = json.loads(data, object_hook=AttrDict) if data.startswith("{") else None
        if chunk and chunk.choices:
            return self._formatter(chunk)
        return event if self._reply.events else chunk  # the usage, or the end

    def _frame(self, result: Any) -> str:
        result = result.model_dump() if hasattr(result, "model_dump") else result
        text = compact_json(result) if isinstance(result, dict | list) else _checked(result)
        if not (text and self._reply.events):
            return text if not text or text.endswith("\n") else text + "\n"
        lines = text.rstrip("\n").split("\n")
        return "\n".join(lines if text.startswith(SSE_FIELDS) else [f"data: {line}" for line in lines]) + "\n\n"


SessionFactory = Callable[[TextInput, ReplyFormat, list[int]], FormatterSession]


def _dry_run(start: SessionFactory) -> Exception | None:
    try:
        session = start(TextInput(0, parameters={"stream": True}, input_text="a"), ReplyFormat(streams=True), [0])
        session.push(GeneratedToken(0, 0, "b", 0.0))
        session.push(GeneratedToken(0, 0, "c", 0.0, finish_reason="length"))
    except Exception as error:
        return error
    return None


def _unpacks_three(formatter: Formatter) -> bool:
    """Whether it expects three values of `get_next_token`. If the dry run fails for another reason, read its source."""
    error = _dry_run(partial(RequestOutputSession, formatter, gives_index=True))
    if error is None or "values to unpack" in str(error):
        return error is not None
    with suppress(OSError, TypeError):
        lines = (line for line in inspect.getsource(formatter).splitlines() if "get_next_token(" in line)
        return any(line.partition("=")[0].count(",") == 2 for line in lines)
    return False


def session_factory(formatter: Formatter, async_style: bool) -> SessionFactory:
    parameters = inspect.signature(formatter).parameters.values()
    if sum(parameter.kind is parameter.POSITIONAL_OR_KEYWORD for parameter in parameters) >= LEGACY_PARAMETERS:
        return partial(LegacyTokenSession, formatter)
    with_output = partial(RequestOutputSession, formatter, gives_index=not _unpacks_three(formatter))
    with_response = partial(OpenAiResponseSession, formatter)
    if first_annotation(formatter) in ("requestoutput", "textgenerationoutput"):
        return with_output
    code = getattr(formatter, "__code__", None)
    words = (*code.co_names, *code.co_consts) if code else ()
    if not async_style and "sequences" in words:
        return with_output
    response_first = async_style or "choices" in words
    likely: list[SessionFactory] = [with_response, with_output] if response_first else [with_output, with_response]
    return next((start for start in likely if _dry_run(start) is None), likely[0])


def takes_openai_reply(start: SessionFactory) -> bool:
    return isinstance(start, partial) and start.func is OpenAiResponseSession
