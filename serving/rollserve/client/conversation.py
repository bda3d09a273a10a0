"""A chat with a model, and its history."""

from collections.abc import Generator, Iterator, Mapping
from contextlib import suppress
from typing import Any

import httpx

from .chunks import CUT_OFF, DONE, NO_STREAM, StreamChunk, read_chunk
from .endpoint import Endpoint
from .http import ClientError


class Conversation:
    def __init__(self, endpoint: Endpoint, model: str, system: str | None, sampling: Mapping[str, Any]) -> None:
        self._endpoint = endpoint
        self._fields = {"model": model, "stream": True, **sampling}
        self._opening = [{"role": "system", "content": system}] if system else []
        self.history: list[dict[str, str]] = []

    def ask(self, question: str) -> Generator[StreamChunk]:
        """Closing the generator cancels the answer. The history keeps a partial answer, but no unanswered question."""
        asked, pieces = {"role": "user", "content": question}, []
        try:
            for chunk in self._stream([*self._opening, *self.history, asked]):
                pieces.append(chunk.text)
                yield chunk
        finally:
            if answer := "".join(pieces):
                self.history += [asked, {"role": "assistant", "content": answer}]

    def _stream(self, messages: list[dict[str, str]]) -> Generator[StreamChunk]:
        endpoint, began, ended = self._endpoint, False, False
        document = {**self._fields, "messages": messages}
        with endpoint.open(f"{endpoint.prefix}/chat/completions", document, timeout=None) as reply:
            if reply.status_code != 200:
                raise endpoint.status_error(reply.status_code, reply.read())
            for line in _lines(reply):
                if chunk := read_chunk(line, endpoint):
                    if chunk is DONE:
                        return
                    began, ended = True, ended or bool(chunk.finish_reason)
                    yield chunk
        if not ended:
            raise ClientError(CUT_OFF if began else NO_STREAM)


def _lines(reply: httpx.Response) -> Iterator[bytes]:
    """Not `iter_lines`, which also splits at Unicode line separators inside a token's text."""
    unfinished = b""
    with suppress(httpx.RemoteProtocolError):  # The caller reports a stream that ends early.
        for received in reply.iter_bytes():
            *lines, unfinished = (unfinished + received).split(b"\n")
            yield from lines
        yield unfinished
