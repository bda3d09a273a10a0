"""A message, the events of its stream, and errors."""

from collections.abc import Iterator

from rollserve_engine.schemas.openai.renderers import ResponseMetadata
from rollserve_engine.schemas.rendering import Document
from rollserve_engine.schemas.request import GenerationRequest

from ..blocks import Block, BlockRenderer

OVERLOADED = 529
ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
    OVERLOADED: "overloaded_error",
}
DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
SIGNATURE = "unsigned"  # Nothing checks it, but clients drop a thinking block whose signature is empty.


def error_document(status: int, message: str) -> Document:
    kind = ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
    return {"type": "error", "error": {"type": kind, "message": message}}


def _content(block: Block, signature: str = SIGNATURE) -> Document:
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": signature}
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": block.arguments or {}}


class MessageRenderer(BlockRenderer):
    call_id_prefix = "toolu_"

    def __init__(
        self, request: GenerationRequest, metadata: ResponseMetadata, max_tokens: int, stops: object, *, streams: bool
    ) -> None:
        """`stops` are the client's own: a format of tool calls may add some."""
        super().__init__(request, metadata, streams=streams)
        self._max_tokens, self._stops = max_tokens, stops if isinstance(stops, list) else [stops]

    def _envelope(self, content: list[Document], stop: Document) -> Document:
        cached = self.cached_tokens
        usage: Document = {
            "input_tokens": self.outputs[0].prompt_length - cached,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": cached,
            "output_tokens": self.token_count,
        }
        head = {"id": self.metadata.id, "type": "message", "role": "assistant", "model": self.metadata.model}
        return {**head, "content": content, **stop, "usage": usage}

    def _stop(self) -> Document:
        matched = None
        if self.is_cut_off:
            reason = "max_tokens" if self.token_count >= self._max_tokens else "model_context_window_exceeded"
        elif self.finish_reason == "tool_calls":
            reason = "tool_use"
        elif (stop := self.outputs[0].tokens[-1].stop) and stop in self._stops:
            reason, matched = "stop_sequence", stop
        else:
            reason = "end_turn"
        return {"stop_reason": reason, "stop_sequence": matched}

    def begin(self) -> Iterator[Document]:
        yield {"type": "message_start", "message": self._envelope([], {"stop_reason": None, "stop_sequence": None})}

    def open_block(self, index: int, block: Block) -> Iterator[Document]:
        yield {"type": "content_block_start", "index": index, "content_block": _content(block, signature="")}

    def extend_block(self, index: int, piece: Block) -> Iterator[Document]:
        kind, key = DELTAS[piece.kind]
        yield {"type": "content_block_delta", "index": index, "delta": {"type": kind, key: piece.text}}

    def close_block(self, index: int, block: Block) -> Iterator[Document]:
        if block.kind == "reasoning":
            delta = {"type": "signature_delta", "signature": SIGNATURE}
            yield {"type": "content_block_delta", "index": index, "delta": delta}
        yield {"type": "content_block_stop", "index": index}

    def reply(self) -> Document:
        message = self._envelope(list(map(_content, self.blocks)), self._stop())
        message["usage"]["output_tokens_details"] = {"thinking_tokens": self.reasoning_tokens}
        return message

    def finish(self, reply: Document) -> Iterator[Document]:
        delta = {name: reply[name] for name in ("stop_reason", "stop_sequence")}
        yield {"type": "message_delta", "delta": delta, "usage": reply["usage"]}
        yield {"type": "message_stop"}

    def failure(self, code: int, message: str) -> str:
        return self.frame(error_document(500 if code == 424 else code, message))
