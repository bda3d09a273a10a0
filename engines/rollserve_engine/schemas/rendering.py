"""The base of every response format: a `Renderer` turns a request's events into the text to send."""

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from ..protocol.generate import Formatted, GeneratedToken, PromptScored, ScoredToken, Tokenized
from .request import GenerationRequest

OUTPUT_FORMATTERS = ("json", "jsonlines", "sse", "none")


Event = Tokenized | PromptScored | GeneratedToken | Formatted
Document = dict[str, Any]

_encode = json.JSONEncoder(ensure_ascii=False, check_circular=False, allow_nan=False).encode
# Legal in JSON, but clients that use `splitlines` would cut a record at them.
_LINE_SEPARATORS = {chr(code): f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}
_SLICE = 1 << 16
_LIST_SLICE = 256


def to_json(value: object) -> str:
    text = _encode(value)
    if text.isascii():
        return text
    # In slices, so that a thread which renders megabytes lets others run in between.
    return "".join([_escape_separators(text[start : start + _SLICE]) for start in range(0, len(text), _SLICE)])


def _escape_separators(text: str) -> str:
    for separator, escaped in _LINE_SEPARATORS.items():
        text = text.replace(separator, escaped)
    return text


def long_json(value: object) -> str:
    """`to_json`, with lists taken in slices, so that a thread which renders many tokens lets others run in between."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{to_json(key)}: {long_json(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list) and len(value) > _LIST_SLICE:
        slices = (value[start : start + _LIST_SLICE] for start in range(0, len(value), _LIST_SLICE))
        return "[" + ", ".join(to_json(items)[1:-1] for items in slices) + "]"
    return to_json(value)


def json_list(items: Iterable[object]) -> str:
    """Item by item, for the same reason."""
    return f"[{', '.join(long_json(item) for item in items)}]"


def json_line(value: object, encode: Callable[[object], str] = to_json) -> str:
    return encode(value) + "\n"


def server_sent_event(value: object, encode: Callable[[object], str] = to_json) -> str:
    return f"data: {encode(value)}\n\n"


@dataclass
class CompletionOutput:
    """All that is known so far about one generated text."""

    prompt: str
    prompt_length: int
    seed: int
    thinking: bool = False  # the prompt left a reasoning block open
    scored_prompt: list[ScoredToken] = field(default_factory=list)
    tokens: list[GeneratedToken] = field(default_factory=list)
    cached_tokens: int = 0  # of the prompt. It is known with the first token.

    @property
    def text(self) -> str:
        return "".join(token.text for token in self.tokens)


class Renderer:
    content_type = "application/json"
    streams = False

    def __init__(self, request: GenerationRequest) -> None:
        self.request = request
        self.outputs: list[CompletionOutput] = []

    @property
    def token_count(self) -> int:
        return sum(len(output.tokens) for output in self.outputs)

    @property
    def cached_tokens(self) -> int:
        """Each prompt counts once, and not what its copies took from one another."""
        counts, copies = [output.cached_tokens for output in self.outputs], self.request.copies
        return sum(min(counts[start : start + copies]) for start in range(0, len(counts), copies))

    def feed(self, index: int, event: Event) -> str:
        """The text to send for this event; often none."""
        match event:
            case GeneratedToken():
                self.outputs[index].tokens.append(event)
                self.outputs[index].cached_tokens += event.cached_tokens
                return self.token(index, event)
            case PromptScored():
                self.outputs[index].scored_prompt[event.start :] = event.tokens
                self.outputs[index].cached_tokens = event.cached_tokens
                return self.no_token(index) if event.last else ""
            case Formatted():
                return event.text
            case Tokenized():
                self.outputs = [self._start(event, output) for output in range(self.request.outputs)]
        return ""

    def _start(self, event: Tokenized, index: int) -> CompletionOutput:
        source = index // self.request.copies
        given = self.request.prompts[source]
        prompt = given if isinstance(given, str) else event.prompt_texts[source] or ""
        seed = self.request.parameters_for(index).seed
        return CompletionOutput(prompt, len(event.prompt_ids[source]), seed, event.thinking)

    def token(self, index: int, token: GeneratedToken) -> str:
        return ""

    def no_token(self, index: int) -> str:
        """In place of `token`, for a request that asks for none."""
        return ""

    def end(self) -> str:
        """What follows the last token."""
        return ""

    def failure(self, code: int, message: str) -> str:
        """How a stream that has begun ends in an error. A buffered reply fails with a status instead."""
        raise NotImplementedError


class TokenizedRenderer(Renderer):
    """Generates nothing. The reply is what `describe` makes of the prompts' tokens."""

    def __init__(self, request: GenerationRequest, describe: Callable[[Tokenized], object]) -> None:
        super().__init__(replace(request, only_tokenize=True))
        self._describe = describe

    def feed(self, index: int, event: Event) -> str:
        if isinstance(event, Tokenized):
            self._tokenized = event
        return super().feed(index, event)

    def end(self) -> str:
        return long_json(self._describe(self._tokenized))


class PassthroughRenderer(Renderer):
    """For a user's output formatter, whose text arrives as events of its own. Several texts follow one another."""

    def __init__(self, request: GenerationRequest, content_type: str, streams: bool) -> None:
        super().__init__(request)
        self.content_type, self.streams = content_type, streams
        self._held: list[list[str]] = [[] for _ in range(request.outputs)]
        self._mid_line = False

    def feed(self, index: int, event: Event) -> str:
        text = super().feed(index, event)
        if index or not self.streams:
            self._held[index].append(text)
            return ""
        self._mid_line = not text.endswith("\n") if text else self._mid_line
        return text

    def end(self) -> str:
        return "".join(text for pieces in self._held for text in pieces)

    def failure(self, code: int, message: str) -> str:
        return error_record(code, message, self.content_type, self._mid_line)


def error_record(code: int, message: str, content_type: str, mid_line: bool) -> str:
    """Ends a stream whose framing is the user's own."""
    frame = server_sent_event if content_type.startswith("text/event-stream") else json_line
    return "\n" * mid_line + frame({"error": message, "code": code})
