"""The base of the replies that are a list of blocks: reasoning, text and tool calls."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Literal

from rollserve_engine.protocol.generate import Formatted, GeneratedToken
from rollserve_engine.schemas.chat.output_parser import OutputParser
from rollserve_engine.schemas.openai.renderers import ChatRenderer, ResponseMetadata
from rollserve_engine.schemas.rendering import Document, Event, long_json, server_sent_event
from rollserve_engine.schemas.request import GenerationRequest

from ..errors import GenerationFailed, InvalidInput
from ..http.bounded_json import bounded_loads


@dataclass
class Block:
    """A whole block, or a piece of one. Of a call's pieces only the first has a name."""

    kind: Literal["reasoning", "text", "call"]
    pieces: list[str]
    name: str = ""
    call_id: str = ""
    logprobs: list[Document] = field(default_factory=list)
    is_cut_off: bool = False

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    @property
    def arguments(self) -> Document | None:
        """None if the call was broken off."""
        try:
            value = bounded_loads(self.text)
            long_json(value).encode()  # It may hold half of a surrogate pair, or a number that has overflowed.
        except (InvalidInput, ValueError):
            return None
        return value if isinstance(value, dict) else None


def _pieces(choice: Document) -> Iterator[Block]:
    message = choice.get("delta") or choice.get("message") or {}
    if reasoning := message.get("reasoning_content"):
        yield Block("reasoning", [str(reasoning)])
    logprobs = (choice.get("logprobs") or {}).get("content") or []
    if (text := message.get("content")) or logprobs:
        yield Block("text", [str(text or "")], logprobs=logprobs)
    for call in message.get("tool_calls") or ():
        function = call["function"]
        yield Block("call", [str(function.get("arguments") or "")], function.get("name") or "", call.get("id") or "")


def _formatted_choices(text: str, streams: bool) -> Iterator[Document]:
    for event in text.split("\n\n") if streams else [text]:
        if streams:
            event = "\n".join(line[len("data:") :] for line in event.split("\n") if line.startswith("data:"))
        if event.strip() not in ("", "[DONE]"):
            yield from json.loads(event)["choices"][:1]


class BlockRenderer(ChatRenderer, ABC):
    """Regroups a chat completion: its own, or the one that the user's output formatter has made of the same tokens."""

    def __init__(self, request: GenerationRequest, metadata: ResponseMetadata, *, streams: bool) -> None:
        super().__init__(request, metadata)
        self.streams, self.content_type = streams, "text/event-stream" if streams else "application/json"
        self.is_formatted = False
        self.blocks: list[Block] = []
        self.finish_reason: str | None = None  # in a chat completion's words
        self._late: list[Block] = []
        self._formatted: list[Block] = []
        self._has_begun = False

    @abstractmethod
    def begin(self) -> Iterator[Document]:
        """The events before the first block."""

    @abstractmethod
    def open_block(self, index: int, block: Block) -> Iterator[Document]: ...

    @abstractmethod
    def extend_block(self, index: int, piece: Block) -> Iterator[Document]: ...

    @abstractmethod
    def close_block(self, index: int, block: Block) -> Iterator[Document]: ...

    @abstractmethod
    def reply(self) -> Document:
        """The whole reply. It is called once, unless the request fails."""

    @abstractmethod
    def finish(self, reply: Document) -> Iterator[Document]:
        """The events after the last block."""

    def frame(self, event: Document) -> str:
        return f"event: {event['type']}\n{server_sent_event(event)}"

    def send(self, events: Iterator[Document]) -> str:
        """The first events wait for the first token, so that an earlier error gets a status."""
        sent = [*(() if self._has_begun else self.begin()), *events]
        self._has_begun = True
        return "".join(map(self.frame, sent)) if self.streams else ""

    def feed(self, index: int, event: Event) -> str:
        if not isinstance(event, Formatted):
            return super().feed(index, event)
        try:
            for choice in _formatted_choices(event.text, self.streams):
                self._formatted += self._read(choice)
        except (ValueError, LookupError, TypeError, AttributeError):
            raise GenerationFailed(
                "the model's output formatter gave something other than a chat completion, which this route needs"
            ) from None
        return ""

    def token(self, index: int, token: GeneratedToken) -> str:
        if self.is_formatted:  # What the formatter made of a token comes just before that token.
            pieces, self._formatted = self._formatted, []
        elif self.streams:
            pieces = self._read(self._choice(index, [token], first=False))
        else:
            return ""
        return self.send(self._add_in_order(pieces))

    def end(self) -> str:
        tokens = self.outputs[0].tokens
        is_unread = tokens and not (self.streams or self.is_formatted)
        text = self.send(self._last_blocks(self._read(self._choice(0, tokens, first=True)) if is_unread else []))
        reply = self.reply()
        return text + self.send(self.finish(reply)) if self.streams else long_json(reply)

    def _read(self, choice: Document) -> list[Block]:
        self.finish_reason = choice.get("finish_reason") or self.finish_reason
        return list(_pieces(choice))

    def _add_in_order(self, pieces: list[Block]) -> Iterator[Document]:
        """A block cannot be opened twice, so whatever comes amid the calls waits until they are over."""
        for piece in pieces:
            if piece.kind != "call" and self.blocks and self.blocks[-1].kind == "call":
                self._late.append(piece)
            else:
                yield from self._add(piece)

    def _add(self, piece: Block) -> Iterator[Document]:
        if not self.blocks or piece.kind != self.blocks[-1].kind or piece.name:
            yield from self._close()
            self.blocks.append(replace(piece, pieces=[], logprobs=[]))
            yield from self.open_block(len(self.blocks) - 1, self.blocks[-1])
        self.blocks[-1].pieces += piece.pieces
        self.blocks[-1].logprobs += piece.logprobs
        yield from self.extend_block(len(self.blocks) - 1, piece)

    def _close(self) -> Iterator[Document]:
        if self.blocks:
            yield from self.close_block(len(self.blocks) - 1, self.blocks[-1])

    def _last_blocks(self, pieces: list[Block]) -> Iterator[Document]:
        yield from self._add_in_order(pieces)
        for piece in self._late:
            yield from self._add(piece)
        if self.is_cut_off and self.blocks:
            self.blocks[-1].is_cut_off = True
        if not self.is_cut_off and all(block.kind == "reasoning" for block in self.blocks):
            yield from self._add(Block("text", [""]))  # Agents take a reply without an answer for a turn to repeat.
        yield from self._close()

    @property
    def is_cut_off(self) -> bool:
        """Once it has ended: whether for lack of room."""
        tokens = self.outputs[0].tokens
        return not tokens or tokens[-1].finish_reason == "length"

    @property
    def reasoning_tokens(self) -> int:
        """Those up to the last that gave any reasoning."""
        if not self.request.parameters.thinks:
            return 0
        output = self.outputs[0]
        parser, count = OutputParser(replace(self.request, include_reasoning=True), output), 0
        for position, token in enumerate(output.tokens, 1):
            delta = parser.push(token.text, last=bool(token.finish_reason))
            if delta.content or delta.calls:
                break
            count = position if delta.reasoning else count
        return count
