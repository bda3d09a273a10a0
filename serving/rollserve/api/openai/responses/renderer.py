"""A response, and the events of its stream."""

import time
from collections.abc import Callable, Iterator
from itertools import count

from rollserve_engine.schemas.openai.renderers import ResponseMetadata, error_document
from rollserve_engine.schemas.rendering import Document
from rollserve_engine.schemas.request import GenerationRequest

from ...blocks import Block, BlockRenderer
from .store import item_id

ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
EVENTS = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}


def _logprobs(entries: list[Document]) -> list[Document]:
    """Unlike a chat's, these must have `bytes`."""

    def with_bytes(entry: Document) -> Document:
        return entry | {"bytes": entry["bytes"] or []}

    return [with_bytes(one) | {"top_logprobs": list(map(with_bytes, one["top_logprobs"]))} for one in entries]


def _part(block: Block) -> Document:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": _logprobs(block.logprobs)}


class ResponseRenderer(BlockRenderer):
    def __init__(
        self,
        request: GenerationRequest,
        metadata: ResponseMetadata,
        echoed: Document,
        on_done: Callable[[Document], None],
        *,
        streams: bool,
    ) -> None:
        """`on_done` gets the response before the client does."""
        super().__init__(request, metadata, streams=streams)
        self._echoed, self._on_done = echoed, on_done
        self._items: list[Document] = []  # those that are closed
        self._numbers = count()

    def frame(self, event: Document) -> str:
        return super().frame(event | {"sequence_number": next(self._numbers)})

    def _response(self, status: str, **fields: object) -> Document:
        head = {"id": self.metadata.id, "object": "response", "created_at": self.metadata.created, "status": status}
        unknown = dict.fromkeys(("error", "incomplete_details", "completed_at", "usage"))
        return {**head, "model": self.metadata.model, "output": [*self._items], **unknown, **self._echoed, **fields}

    def _item(self, index: int, block: Block, status: str) -> Document:
        item = {"id": item_id(ID_PREFIXES[block.kind], self.metadata.id, index), "status": status}
        if block.kind == "call":
            call = {"call_id": block.call_id, "name": block.name, "arguments": block.text}
            return {**item, "type": "function_call", **call}
        content = [] if status == "in_progress" else [_part(block)]
        if block.kind == "reasoning":
            return {**item, "type": "reasoning", "summary": [], "content": content}
        return {**item, "type": "message", "role": "assistant", "content": content}

    def _event(self, kind: str, index: int, block: Block, **fields: object) -> Document:
        place = {"item_id": item_id(ID_PREFIXES[block.kind], self.metadata.id, index), "output_index": index}
        return {"type": f"response.{kind}", **place, **({} if block.kind == "call" else {"content_index": 0}), **fields}

    def begin(self) -> Iterator[Document]:
        for name in ("response.created", "response.in_progress"):
            yield {"type": name, "response": self._response("in_progress")}

    def open_block(self, index: int, block: Block) -> Iterator[Document]:
        item = self._item(index, block, "in_progress")
        yield {"type": "response.output_item.added", "output_index": index, "item": item}
        if block.kind != "call":
            yield self._event("content_part.added", index, block, part=_part(block))

    def extend_block(self, index: int, piece: Block) -> Iterator[Document]:
        scores = {"logprobs": _logprobs(piece.logprobs)} if piece.kind == "text" else {}
        yield self._event(f"{EVENTS[piece.kind]}.delta", index, piece, delta=piece.text, **scores)

    def close_block(self, index: int, block: Block) -> Iterator[Document]:
        done = f"{EVENTS[block.kind]}.done"
        if block.kind == "call":
            is_whole = block.arguments is not None
            yield self._event(done, index, block, name=block.name, arguments=block.text)
        else:
            is_whole, part = not block.is_cut_off, _part(block)
            yield self._event(done, index, block, **{name: part[name] for name in ("text", "logprobs") if name in part})
            yield self._event("content_part.done", index, block, part=part)
        self._items.append(self._item(index, block, "completed" if is_whole else "incomplete"))
        yield {"type": "response.output_item.done", "output_index": index, "item": self._items[-1]}

    def reply(self) -> Document:
        prompt, generated = self.outputs[0].prompt_length, self.token_count
        usage = {
            "input_tokens": prompt,
            "input_tokens_details": {"cached_tokens": self.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": generated,
            "output_tokens_details": {"reasoning_tokens": self.reasoning_tokens},
            "total_tokens": prompt + generated,
        }
        if self.is_cut_off:
            response = self._response("incomplete", usage=usage, incomplete_details={"reason": "max_output_tokens"})
        else:
            response = self._response("completed", usage=usage, completed_at=int(time.time()))
        self._on_done(response)
        return response

    def finish(self, reply: Document) -> Iterator[Document]:
        yield {"type": f"response.{reply['status']}", "response": reply}

    def failure(self, code: int, message: str) -> str:
        """OpenAI's SDK raises on an event that has `error`, and other clients wait for `response.failed`."""
        error = {"code": "server_error", "message": message}
        event = {"type": "error", **error, "param": None, **error_document(500 if code == 424 else code, message)}
        return self.send(iter([event, {"type": "response.failed", "response": self._response("failed", error=error)}]))
