"""A chat with a model, and its history."""

from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import suppress
from typing import Any

import httpx

from .chunks import CUT_OFF, DONE, NO_STREAM, StreamChunk, read_chunk
from .endpoint import Endpoint
from .http import ClientError

# rollserve's words and vLLM's: OpenAI's API has no code for it.
NO_TEMPLATE = ("no chat template", "provide a chat template")
CONTINUATION_TOKENS = 64  # A base model does not end by itself, and the route's default of 16 is hardly a sentence.


class Conversation:
    def __init__(
        self,
        endpoint: Endpoint,
        model: str,
        system: str | None,
        sampling: Mapping[str, Any],
        notify: Callable[[str], object] = lambda notice: None,
    ) -> None:
        self._notify, self._has_template = notify, True
        self._endpoint = endpoint
        self._fields = {"model": model, "stream": True, **sampling}
        self._opening = [{"role": "system", "content": system}] if system else []
        self.history: list[dict[str, str]] = []

    def ask(self, question: str) -> Generator[StreamChunk]:
        """Closing the generator cancels the answer. The history keeps a partial answer, but no unanswered question."""
        asked, pieces = {"role": "user", "content": question}, []
        try:
            for chunk in self._answer([*self._opening, *self.history, asked]):
                pieces.append(chunk.text)
                yield chunk
        finally:
            if answer := "".join(pieces):
                self.history += [asked, {"role": "assistant", "content": answer}]

    def _answer(self, messages: list[dict[str, str]]) -> Generator[StreamChunk]:
        if self._has_template:
            try:
                yield from self._stream("chat/completions", {**self._fields, "messages": messages})
                return
            except ClientError as error:
                if error.status != 400 or not any(words in str(error) for words in NO_TEMPLATE):
                    raise
            self._has_template = False
            self._notify("This model has no chat template, so it continues your text and does not answer it.")
        # Each continuation follows its text directly, and each new text begins a line.
        parts = (("" if one["role"] == "assistant" else "\n") + one["content"] for one in messages)
        prompt = "".join(parts).removeprefix("\n")
        yield from self._stream("completions", {"max_tokens": CONTINUATION_TOKENS, **self._fields, "prompt": prompt})

    def _stream(self, route: str, document: Mapping[str, Any]) -> Generator[StreamChunk]:
        endpoint, began, ended = self._endpoint, False, False
        with endpoint.open(f"{endpoint.prefix}/{route}", document, timeout=None) as reply:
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
