"""OpenAI's completions: the request, the reply, and the stream."""

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

from ..protocol.generate import GeneratedToken, Prompt, ScoredToken
from .constraints import read_constraint
from .fields import Fields, checked_ids, checked_text
from .parameters import MAX_ALTERNATIVES, read_parameters
from .rendering import Document, Renderer, json_line, json_list, server_sent_event, to_json
from .request import MAX_INPUTS, GenerationRequest, InvalidRequest

DEFAULT_MAX_TOKENS = 16
FINISH_REASONS = {None: None, "length": "length", "eos_token": "stop", "stop_sequence": "stop"}
ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


@dataclass(frozen=True)
class Identity:
    """What every chunk of one reply repeats."""

    id: str
    created: int
    model: str


def error_document(status: int, message: str, code: str | None = None, parameter: str | None = None) -> Document:
    kind = ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    return {"error": {"message": message, "type": kind, "param": parameter, "code": code}}


def requested_model(document: object) -> str | None:
    return Fields("the body", document).text("model")


def parse_completion(document: object, identity: Identity, fallback_seed: int, *, bare_lines: bool = False) -> Renderer:
    body = Fields("the body", document)
    body.find("model", "user")
    body.refuse("suffix", "use_beam_search")
    prompts = _read_prompts(body)
    copies = body.integer("n", minimum=1, maximum=MAX_INPUTS) or 1
    if body.integer("best_of", minimum=1) not in (None, copies):
        raise InvalidRequest("`best_of` is supported only when it equals `n`", "best_of")

    max_tokens = body.integer("max_tokens", minimum=1)
    temperature = body.number("temperature", 1.0, maximum=2)
    parameters, seed_given = read_parameters(body, max_tokens or DEFAULT_MAX_TOKENS, temperature, fallback_seed)
    parameters.must_fit = max_tokens is not None
    parameters.constraint = read_constraint(body)
    parameters.alternatives = body.integer("logprobs", minimum=0, maximum=MAX_ALTERNATIVES)
    echo = bool(body.flag("echo"))
    parameters.score_prompt = echo and parameters.alternatives is not None
    stream, include_usage = body.flag("stream"), body.nested("stream_options").flag("include_usage")

    request = GenerationRequest(prompts, parameters, seed_given, copies, body.unread())
    if stream:
        return CompletionStream(request, identity, echo=echo, include_usage=bool(include_usage), bare_lines=bare_lines)
    return Completion(request, identity, echo=echo)


def _read_prompts(body: Fields) -> list[Prompt]:
    prompt = body.find("prompt")[1]
    if prompt is None or prompt == []:
        raise InvalidRequest("`prompt` is required: a string, a list of token ids, or a list of either", "prompt")
    entries = prompt if isinstance(prompt, list) and not isinstance(prompt[0], int) else [prompt]
    return [
        checked_ids("prompt", entry) if isinstance(entry, list) else checked_text("prompt", entry) for entry in entries
    ]


def _logprobs(tokens: list[ScoredToken], offset: int) -> Document:
    return {
        "tokens": [token.text for token in tokens],
        "token_logprobs": [token.logprob for token in tokens],
        "top_logprobs": [
            None
            if token.logprob is None
            else {rival.text: rival.logprob for rival in [*reversed(token.alternatives), token]}
            for token in tokens
        ],
        "text_offset": list(accumulate((len(token.text) for token in tokens[:-1]), initial=offset)),
    }


class Completion(Renderer):
    kind = "text_completion"

    def __init__(self, request: GenerationRequest, identity: Identity, *, echo: bool = False) -> None:
        super().__init__(request)
        self._echo = echo
        self._head = {
            "id": identity.id,
            "object": self.kind,
            "created": identity.created,
            "model": identity.model,
        }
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


class CompletionStream(Completion):
    content_type = "text/event-stream"
    streams = True

    def __init__(
        self,
        request: GenerationRequest,
        identity: Identity,
        *,
        echo: bool = False,
        include_usage: bool = False,
        bare_lines: bool = False,
    ) -> None:
        """With `bare_lines` the chunks are JSON lines, as DJL sends them."""
        super().__init__(request, identity, echo=echo)
        self._include_usage = include_usage
        self._frame, self._done = (json_line, "") if bare_lines else (server_sent_event, "data: [DONE]\n\n")
        if bare_lines:
            self.content_type = "application/jsonlines"

    @cached_property
    def _around_choice(self) -> tuple[str, str]:
        """What every chunk repeats is written once."""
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
