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
from ..protocol.sampling_params import SamplingParams
from ..schemas.openai import renderers as openai
from ..schemas.request import GenerationRequest
from .djl.outputs import compact_json
from .djl.request_io import TextGenerationOutput, TextInput, Token
from .input_formatting import first_annotation

log = logging.getLogger(__name__)

LEGACY_PARAMETERS = 5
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

    def __init__(self, formatter: Formatter, request: TextInput, document: Any, prompt_ids: list[int]) -> None:
        self._formatter, self._prompt_ids = formatter, prompt_ids
        self._document = document if isinstance(document, dict) else {}
        self.output = TextGenerationOutput(request.request_id or 0, request)
        self._sequence = self.output.sequences[0]

    def score_prompt(self, tokens: list[ScoredToken]) -> None:
        self.output.prompt_tokens_details = list(map(_token, tokens))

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

    def _format(self, token: GeneratedToken) -> str:
        tokens, request, last = self._sequence.tokens, self.output.input, self.output.finished
        details = {}
        if request.parameters.get("details"):
            details = {
                "finish_reason": token.finish_reason,
                "tokens": self.output.get_tokens_as_dict() if last else [],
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
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None

    def model_dump(self, **_: Any) -> Any:
        return json.loads(self.model_dump_json())

    def model_dump_json(self, **_: Any) -> str:
        return compact_json(self)


class OpenAiResponseSession(FormatterSession):
    """DJL's async mode: the formatter gets OpenAI's reply, or each event of its stream."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        is_chat, streams = "messages" in self._document, self.output.input.parameters.get("stream")
        whole = openai.ChatRenderer if is_chat else openai.CompletionRenderer
        streamed = openai.ChatStreamRenderer if is_chat else openai.CompletionStreamRenderer
        name = f"{'chatcmpl' if is_chat else 'cmpl'}-{self.output.input.client_request_id}"
        metadata = openai.ResponseMetadata(name, int(time.time()), str(self._document.get("model") or "lmi"))
        self._renderer = (streamed if streams else whole)(GenerationRequest([""], SamplingParams(1)), metadata)
        self._renderer.feed(0, Tokenized(0, [self._prompt_ids], [None]))

    def _format(self, token: GeneratedToken) -> str:
        renderer = self._renderer
        text = renderer.feed(0, token) + (renderer.end() if token.finish_reason else "")
        if renderer.streams:
            return "".join(self._line(f"{event}\n\n") for event in text.split("\n\n") if event)
        return text and self._line(json.loads(text, object_hook=AttrDict))

    def _line(self, argument: Any) -> str:
        result = self._formatter(argument)
        result = result.model_dump() if hasattr(result, "model_dump") else result
        text = compact_json(result) if isinstance(result, dict | list) else _checked(result)
        return text if not text or text.endswith("\n") else text + "\n"


SessionFactory = Callable[[TextInput, Any, list[int]], FormatterSession]


def _dry_run(start: SessionFactory) -> Exception | None:
    try:
        session = start(TextInput(0, parameters={"stream": True}, input_text="a"), {}, [0])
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
    likely: list[SessionFactory] = [with_response, with_output] if async_style else [with_output, with_response]
    if not async_style and "sequences" in getattr(getattr(formatter, "__code__", None), "co_names", ()):
        return with_output
    return next((start for start in likely if _dry_run(start) is None), likely[0])
