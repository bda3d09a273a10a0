"""OpenAI's responses to completions and chats. The worker also shows them to DJL's async output formatters."""

from dataclasses import asdict, dataclass
from functools import cached_property

from ...protocol.generate import GeneratedToken
from ..chat.output_parser import MessageDelta, OutputParser, ToolCallDelta
from ..rendering import Document, Renderer, json_line, json_list, long_json, server_sent_event, to_json
from ..request import GenerationRequest
from .logprobs import AlignedToken, TokenAligner, align_prompt, chat_logprobs, completion_logprobs

FINISH_REASONS = {None: None, "length": "length", "eos_token": "stop", "stop_sequence": "stop"}
ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


@dataclass(frozen=True)
class ResponseMetadata:
    """The fields that every chunk of a response repeats."""

    id: str
    created: int
    model: str
    system_fingerprint: str | None = None


def error_document(status: int, message: str, code: str | None = None, parameter: str | None = None) -> Document:
    kind = ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    return {"error": {"message": message, "type": kind, "param": parameter, "code": code}}


def _finish_reason(tokens: list[GeneratedToken]) -> str | None:
    return FINISH_REASONS[tokens[-1].finish_reason] if tokens else "length"


class CompletionRenderer(Renderer):
    kind = "text_completion"

    def __init__(self, request: GenerationRequest, metadata: ResponseMetadata, *, echo: bool = False) -> None:
        super().__init__(request)
        self.metadata, self._echo = metadata, echo
        self._head = {"id": metadata.id, "object": self.kind, **asdict(metadata)}
        self._scores = request.parameters.alternatives is not None
        self._aligners = [TokenAligner() for _ in range(request.outputs) if self._scores]
        self._lengths = [0] * request.outputs  # of the texts so far, kept only for the aligners

    def _choice(self, index: int, tokens: list[GeneratedToken], *, first: bool) -> Document:
        output, echoed, reason = self.outputs[index], first and self._echo, _finish_reason(tokens)
        prompt, text, logprobs = output.prompt if echoed else "", "".join([token.text for token in tokens]), None
        if self._scores:
            aligned: list[AlignedToken] = []
            if echoed:
                prompt, aligned = align_prompt(output.scored_prompt, prompt)
                self._aligners[index] = TokenAligner(len(prompt))
            logprobs = completion_logprobs(aligned + self._align(index, tokens, [self._next_span(index, text)]))
        return {"index": index, "text": prompt + text, "logprobs": logprobs, "finish_reason": reason}

    def _next_span(self, index: int, text: str) -> range:
        self._lengths[index] += len(text)
        return range(self._lengths[index] - len(text), self._lengths[index])

    def _align(self, index: int, tokens: list[GeneratedToken], spans: list[range]) -> list[AlignedToken]:
        scored = [token.scored for token in tokens if token.scored]
        return self._aligners[index].push(scored, spans, last=_finish_reason(tokens) is not None)

    def _usage(self) -> Document:
        prompt = sum(output.prompt_length for output in self.outputs[:: self.request.copies])
        generated = self.token_count
        counts = {"prompt_tokens": prompt, "completion_tokens": generated, "total_tokens": prompt + generated}
        return counts | {"prompt_tokens_details": {"cached_tokens": self.cached_tokens}}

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
        chunk: Document = {**self._head, "choices": [], **({"usage": None} if self._include_usage else {})}
        before, _, after = self._frame(chunk).rpartition("[]")
        return f"{before}[", f"]{after}"

    def token(self, index: int, token: GeneratedToken) -> str:
        if len(self.outputs[index].tokens) == 1:
            return self._first_chunks(index, [token])
        before, after = self._around_choice
        return before + to_json(self._choice(index, [token], first=False)) + after

    def no_token(self, index: int) -> str:
        return self._first_chunks(index, [])

    def _first_chunks(self, index: int, tokens: list[GeneratedToken]) -> str:
        return long_json(self._choice(index, tokens, first=True)).join(self._around_choice)

    def end(self) -> str:
        usage = self._frame({**self._head, "choices": [], "usage": self._usage()}) if self._include_usage else ""
        return usage + self._done

    def failure(self, code: int, message: str) -> str:
        return self._frame(error_document(500 if code == 424 else code, message)) + self._done


class ChatRenderer(CompletionRenderer):
    kind = "chat.completion"
    call_id_prefix = "call_"

    @cached_property
    def _parsers(self) -> list[OutputParser]:
        """Empty if all of the text is content."""
        needed = self.request.tool_calls or self.request.parameters.thinks
        return [OutputParser(self.request, output) for output in self.outputs] if needed else []

    def _message(self, delta: MessageDelta, parser: OutputParser) -> Document:
        message: Document = {"content": delta.content or (None if delta.calls else "")}
        if delta.reasoning:
            message["reasoning_content"] = delta.reasoning
        if delta.calls:
            message["tool_calls"] = [self._call(call, parser) for call in delta.calls]
        return message

    def _call(self, call: ToolCallDelta, parser: OutputParser) -> Document:
        place = {"index": call.number} if self.streams else {}
        if call.name is None:
            return place | {"function": {"arguments": call.arguments}}
        function = {"name": call.name, "arguments": call.arguments}
        return place | {"id": parser.new_call_id(self.call_id_prefix), "type": "function", "function": function}

    def _choice(self, index: int, tokens: list[GeneratedToken], *, first: bool) -> Document:
        text, reason = "".join([token.text for token in tokens]), FINISH_REASONS[tokens[-1].finish_reason]
        message = {"role": "assistant", "content": text} if first else {"content": text}
        if self._parsers:
            delta = self._parsers[index].push(text, last=reason is not None)
            message |= self._message(delta, self._parsers[index])
            reason = "tool_calls" if reason == "stop" and self._parsers[index].has_calls else reason
        logprobs = None
        if self._scores:
            spans = delta.spans if self._parsers else [self._next_span(index, text)]
            logprobs = chat_logprobs(self._align(index, tokens, spans))
        key = "delta" if self.streams else "message"
        return {"index": index, key: message, "logprobs": logprobs, "finish_reason": reason}


class ChatStreamRenderer(ChatRenderer, CompletionStreamRenderer):
    kind = "chat.completion.chunk"

    def _first_chunks(self, index: int, tokens: list[GeneratedToken]) -> str:
        """The role has a chunk of its own. It waits for the first token, so that an earlier error gets a status."""
        role = {"index": index, "delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        choices = role, self._choice(index, tokens, first=False)
        return "".join(to_json(choice).join(self._around_choice) for choice in choices)
