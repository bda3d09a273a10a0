"""DJL's response formats. A streamed line has both `token` and `outputs`, for clients of any DJL version."""

from dataclasses import dataclass, replace

from rollserve_engine.protocol.generate import GeneratedToken, ScoredToken
from rollserve_engine.schemas import rendering
from rollserve_engine.schemas.rendering import (
    CompletionOutput,
    Document,
    Renderer,
    json_line,
    json_list,
    long_json,
    to_json,
)
from rollserve_engine.schemas.request import GenerationRequest


@dataclass(frozen=True)
class ResponseOptions:
    details: bool
    full_text: bool
    tgi_compat: bool
    async_mode: bool = False
    top_tokens: int | None = None  # at each generated position. None: all that the request computes
    prompt_top_tokens: int = 0
    sequences: int = 1  # of a prompt's texts, how many are sent


class DjlRenderer(Renderer):
    def __init__(self, request: GenerationRequest, options: ResponseOptions) -> None:
        super().__init__(request)
        self._options = options
        self._top_tokens = (request.parameters.alternatives or 0) if options.top_tokens is None else options.top_tokens

    def _token(self, token: GeneratedToken | ScoredToken) -> Document:
        fields = {"id": token.token_id, "text": token.text, "log_prob": token.logprob, "logprob": token.logprob}
        if token.special:
            fields["special_token"] = True
        if self._options.tgi_compat:
            fields["special"] = token.special
        return fields

    def _alternatives(self, token: GeneratedToken) -> list[Document]:
        return list(map(self._token, token.scored.alternatives[: self._top_tokens])) if token.scored else []

    def _prompt_token(self, token: ScoredToken) -> Document:
        if not (count := self._options.prompt_top_tokens):
            return self._token(token)
        return self._token(token) | {"top_tokens": list(map(self._token, token.alternatives[:count]))}

    def _prefix(self, output: CompletionOutput) -> str:
        return output.prompt if self._options.full_text else ""

    def _details(self, output: CompletionOutput, *, with_tokens: bool) -> Document:
        """The `details` member, if it was asked for."""
        if not self._options.details:
            return {}
        reason, count = output.tokens[-1].finish_reason, len(output.tokens)
        details: Document = {"finish_reason": reason, "generated_tokens": count, "inputs": output.prompt}
        if self._options.tgi_compat:
            details |= {"seed": output.seed, "input_length": output.prompt_length}
        if with_tokens:
            details["tokens"] = [self._token(token) for token in output.tokens]
        if output.scored_prompt or self._options.tgi_compat:
            details["prefill"] = [self._prompt_token(token) for token in output.scored_prompt]
        if self._top_tokens:
            details["top_tokens"] = [self._alternatives(token) for token in output.tokens]
        return {"details": details}

    def _result(self, output: CompletionOutput, *, with_tokens: bool) -> Document:
        return {"generated_text": self._prefix(output) + output.text, **self._details(output, with_tokens=with_tokens)}


class JsonRenderer(DjlRenderer):
    def _best_of(self, outputs: list[CompletionOutput]) -> Document:
        """One prompt's result: the text with the highest log-probability, and the next best in its details."""
        best, *others = sorted(outputs, key=lambda output: -sum(token.logprob for token in output.tokens))
        result = self._result(best, with_tokens=True)
        if self._options.details and (sent := others[: self._options.sequences - 1]):
            result["details"]["best_of_sequences"] = [self._other_sequence(output) for output in sent]
        return result

    def _other_sequence(self, output: CompletionOutput) -> Document:
        result = self._result(replace(output, scored_prompt=[]), with_tokens=True)
        del result["details"]["inputs"]
        return {"generated_text": result["generated_text"], **result["details"]}

    def end(self) -> str:
        copies = self.request.copies
        results = [self._best_of(self.outputs[at : at + copies]) for at in range(0, len(self.outputs), copies)]
        return json_list(results) if len(results) > 1 or self._options.tgi_compat else long_json(results[0])


class JsonStreamRenderer(DjlRenderer):
    """The buffered document's bytes, sent as they become known."""

    streams = True

    def token(self, index: int, token: GeneratedToken) -> str:
        if len(self.outputs[0].tokens) > 1:
            return to_json(token.text)[1:-1]
        opening = to_json({"generated_text": self._prefix(self.outputs[0]) + token.text})[:-2]
        return "[" + opening if self._options.tgi_compat else opening

    def _close(self, members: Document) -> str:
        closing = '", ' + long_json(members)[1:] if members else '"}'
        return closing + "]" if self._options.tgi_compat else closing

    def end(self) -> str:
        return self._close(self._details(self.outputs[0], with_tokens=True))

    def failure(self, code: int, message: str) -> str:
        return self._close({"error": message, "code": code})


class TextRenderer(DjlRenderer):
    content_type = "text/plain; charset=utf-8"
    streams = True

    def token(self, index: int, token: GeneratedToken) -> str:
        return (self._prefix(self.outputs[0]) if len(self.outputs[0].tokens) == 1 else "") + token.text

    def failure(self, code: int, message: str) -> str:
        return "\n" + json_line({"error": message, "code": code})


class JsonLinesRenderer(DjlRenderer):
    content_type = "application/jsonlines"
    streams = True
    frame = staticmethod(json_line)

    def token(self, index: int, token: GeneratedToken) -> str:
        return self.frame(self._record(index, token), long_json if token.finish_reason else to_json)

    def _record(self, index: int, token: GeneratedToken) -> Document:
        texts = [""] * len(self.outputs)
        texts[index] = token.text
        record: Document = {"index": index} if len(texts) > 1 or self._options.async_mode else {}
        record |= {"token": self._token(token), "outputs": texts}
        if self._options.tgi_compat or self._options.async_mode:
            record |= {"generated_text": None, "details": None}
        if self._top_tokens:
            record["top_tokens"] = self._alternatives(token)
        if token.finish_reason:
            record |= self._result(self.outputs[index], with_tokens=False)
        return record

    def failure(self, code: int, message: str) -> str:
        return self.frame(
            {
                "token": self._token(ScoredToken(-1, "", -1.0, special=True)),
                "outputs": [""] * len(self.outputs),
                "generated_text": "",
                "details": {"finish_reason": "error", "generated_tokens": self.token_count},
                "error": message,
                "code": code,
                **({"error_type": "generation"} if self._options.tgi_compat else {}),
            }
        )


class SseRenderer(JsonLinesRenderer):
    content_type = "text/event-stream"
    frame = staticmethod(rendering.server_sent_event)


BY_FORMATTER = {"none": TextRenderer, "json": JsonStreamRenderer, "jsonlines": JsonLinesRenderer, "sse": SseRenderer}
