"""OpenAI's responses to completions and chats. The worker also shows them to DJL's async output formatters."""

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

from ...protocol.generate import GeneratedToken, ScoredToken
from ..chat.output_parser import OutputParser
from ..rendering import Document, Renderer, json_line, json_list, server_sent_event, to_json
from ..request import GenerationRequest

FINISH_REASONS = {None: None, "length": "length", "eos_token": "stop", "stop_sequence": "stop"}
ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


@dataclass(frozen=True)
class ResponseMetadata:
    """The fields that every chunk of a response repeats."""

    id: str
    created: int
    model: str


def error_document(status: int, message: str, code: str | None = None, parameter: str | None = None) -> Document:
    kind = ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    return {"error": {"message": message, "type": kind, "param": parameter, "code": code}}


def _logprobs(tokens: list[ScoredToken], offset: int) -> Document:
    return {
        "tokens": [token.text for token in tokens],
        "token_logprobs": [token.logprob for token in tokens],
        "top_logprobs": [
            None if token.logprob is None else {top.text: top.logprob for top in [*reversed(token.alternatives), token]}
            for token in tokens
        ],
        "text_offset": list(accumulate((len(token.text) for token in tokens[:-1]), initial=offset)),
    }


class CompletionRenderer(Renderer):
    kind = "text_completion"

    def __init__(self, request: GenerationRequest, metadata: ResponseMetadata, *, echo: bool = False) -> None:
        super().__init__(request)
        self._echo = echo
        self._head = {"id": metadata.id, "object": self.kind, "created": metadata.created, "model": metadata.model}
        self._offsets = [0] * request.outputs

    def _choice(self, index: int, tokens: list[GeneratedToken], *, first: bool) -> Document:
        output, echoed = self.outputs[index], first and self._echo
        text = (output.prompt if echoed else "") + "".join([token.text for token in tokens])
        logprobs = None
        if self.request.parameters.alternatives is not None:
            scored = (output.scored_prompt if echoed else []) + [token.scored for token in tokens if token.scored]
            logprobs = _logprobs(scored, self._offsets[index])
            self._offsets[index] += sum(len(token.text) for token in scored)
        reason = FINISH_REASONS[tokens[-1].finish_reason]
        return {"index": index, "text": text, "logprobs": logprobs, "finish_reason": reason}

    def _usage(self) -> Document:
        prompt = sum(output.prompt_length for output in self.outputs[:: self.request.copies])
        generated = self.token_count
        return {"prompt_tokens": prompt, "completion_tokens": generated, "total_tokens": prompt + generated}

    def end(self) -> str:
        choices = [self._choice(index, output.tokens, first=True) for index, output in enumerate(self.outputs)]
        return f'{to_json(self._head)[:-1]}, "choices": {json_list(choices)}, "usage": {to_json(self._usage())}}}'


class CompletionStreamRenderer(CompletionRenderer):
    content_type = "text/event-stream"
    streams = True

    def __init__(
        self,
        request: GenerationRequest,
        metadata: ResponseMetadata,
        *,
        echo: bool = False,
        include_usage: bool = False,
        json_lines: bool = False,
    ) -> None:
        """With `json_lines` the chunks are framed as DJL frames them, not as server-sent events."""
        super().__init__(request, metadata, echo=echo)
        self._include_usage = include_usage
        self._frame, self._done = (json_line, "") if json_lines else (server_sent_event, "data: [DONE]\n\n")
        if json_lines:
            self.content_type = "application/jsonlines"

    @cached_property
    def _around_choice(self) -> tuple[str, str]:
        """The JSON before and after the choice, serialized once for all chunks."""
        chunk = {**self._head, "choices": [], **({"usage": None} if self._include_usage else {})}
        before, _, after = self._frame(chunk).rpartition("[]")
        return f"{before}[", f"]{after}"

    def token(self, index: int, token: GeneratedToken) -> str:
        before, after = self._around_choice
        return before + to_json(self._choice(index, [token], first=len(self.outputs[index].tokens) == 1)) + after

    def end(self) -> str:
        usage = self._frame({**self._head, "choices": [], "usage": self._usage()}) if self._include_usage else ""
        return usage + self._done

    def failure(self, code: int, message: str) -> str:
        return self._frame(error_document(500 if code == 424 else code, message)) + self._done


def _scored(token: ScoredToken) -> Document:
    return {"token": token.text, "logprob": token.logprob, "bytes": list(token.text.encode())}


class ChatRenderer(CompletionRenderer):
    kind = "chat.completion"

    @cached_property
    def _parsers(self) -> list[OutputParser]:
        """Empty if all of the text is content."""
        needed = self.request.tool_calls or self.request.parameters.thinks
        return [OutputParser(self.request, output) for output in self.outputs] if needed else []

    def _parse(self, parser: OutputParser, text: str, last: bool) -> Document:
        delta = parser.push(text, last=last)
        message: Document = {"content": delta.content or (None if delta.calls else "")}
        if delta.reasoning:
            message["reasoning_content"] = delta.reasoning
        if delta.calls:
            message["tool_calls"] = [
                ({"index": index} if self.streams else {})
                | {"id": parser.new_call_id("call_"), "type": "function", "function": call._asdict()}
                for index, call in enumerate(delta.calls)
            ]
        return message

    def _choice(self, index: int, tokens: list[GeneratedToken], *, first: bool) -> Document:
        text, reason = "".join(token.text for token in tokens), FINISH_REASONS[tokens[-1].finish_reason]
        message = {"role": "assistant", "content": text} if first else {"content": text}
        if self._parsers:
            message |= self._parse(self._parsers[index], text, reason is not None)
            reason = "tool_calls" if reason == "stop" and "tool_calls" in message else reason
        logprobs = None
        if self.request.parameters.alternatives is not None:
            scored = [token.scored for token in tokens if token.scored]
            logprobs = {"content": [_scored(t) | {"top_logprobs": list(map(_scored, t.alternatives))} for t in scored]}
        key = "delta" if self.streams else "message"
        return {"index": index, key: message, "logprobs": logprobs, "finish_reason": reason}


class ChatStreamRenderer(ChatRenderer, CompletionStreamRenderer):
    kind = "chat.completion.chunk"
