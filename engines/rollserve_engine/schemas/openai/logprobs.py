"""OpenAI's `logprobs`: a reply's tokens, cut so that they spell the text that is sent."""

from collections import deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ...protocol.generate import ScoredToken
from ..rendering import Document

REPLACEMENT = "\ufffd"
MAX_CHARACTER_BYTES = 4


class AlignedToken(NamedTuple):
    token: ScoredToken
    data: bytes  # its part of the text that is sent, which may be none
    offset: int  # in that text, of the character in which it starts


def bytes_of(token: ScoredToken) -> bytes:
    return token.text.encode() if token.data is None else token.data


def _character_size(data: bytearray) -> int:
    """The bytes of the first character, or the broken ones that one replacement character stands for."""
    if data[0] < 0x80:
        return 1
    try:
        return len(data[:MAX_CHARACTER_BYTES].decode()[0].encode())
    except UnicodeDecodeError as error:
        return len(data[: error.start].decode()[0].encode()) if error.start else error.end


class TokenAligner:
    """Gives each token once it is known how much of it is sent, so a stream has the entries of a buffered reply."""

    def __init__(self, offset: int = 0) -> None:
        self._waiting: deque[tuple[ScoredToken, int]] = deque()  # each with where its bytes end
        self._leading: list[ScoredToken] = []  # of a character that is yet to come
        self._data = bytearray()  # the bytes that are not read yet
        self._read_bytes = self._read_characters = 0
        self._sent = offset  # characters
        self._kept, self._start = b"", offset  # of the first token that waits

    def push(self, tokens: Iterable[ScoredToken], spans: Iterable[range], *, last: bool) -> list[AlignedToken]:
        """`spans` are the further characters that are sent, by their places in the text of all tokens so far."""
        for token in tokens:
            self._add(token)
        aligned: list[AlignedToken] = []
        self._read(0, False, aligned)
        for span in spans:
            while self._data and self._read_characters < span.stop:
                sent = self._read_characters >= span.start
                self._read(_character_size(self._data), sent, aligned)
                self._read_characters += 1
        if last:
            self._read(len(self._data), False, aligned)
        return aligned

    def _add(self, token: ScoredToken) -> None:
        """A tokenizer whose bytes are not known gives all of a character with its last token. The others get a byte."""
        data = bytes_of(token)
        if not data and token.text.endswith(REPLACEMENT):
            self._leading.append(token)
            return
        start = self._read_bytes + len(self._data)
        self._waiting += [(one, start + min(size, len(data))) for size, one in enumerate(self._leading, 1)]
        self._waiting.append((token, start + len(data)))
        self._data += data
        self._leading = []

    def _read(self, size: int, sent: bool, aligned: list[AlignedToken]) -> None:
        """Reads one character, or bytes that are not sent, and gives the tokens that end in them."""
        end = self._read_bytes + size
        while self._waiting and self._waiting[0][1] <= end:
            token, token_end = self._waiting.popleft()
            self._take(token_end, sent)
            aligned.append(AlignedToken(token, self._kept, self._start))
            self._kept, self._start = b"", self._sent + (sent and token_end == end)
        self._take(end, sent)
        self._sent += sent

    def _take(self, end: int, sent: bool) -> None:
        size, self._read_bytes = end - self._read_bytes, end
        if sent:
            self._kept += self._data[:size]
        del self._data[:size]


def align_prompt(tokens: Sequence[ScoredToken], prompt: str) -> tuple[str, list[AlignedToken]]:
    """The text to echo, and its tokens. What the tokenizer put around the prompt, such as BOS, has no part in it.

    If the prompt was truncated or normalized, the text is what the model read.
    """
    text = b"".join(map(bytes_of, tokens)).decode(errors="replace")
    start = text.rfind(prompt)
    span = range(start, start + len(prompt)) if start >= 0 else range(len(text))
    return text[span.start : span.stop], TokenAligner().push(tokens, [span], last=True)


def _name(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def _is_unknown(token: ScoredToken) -> bool:
    """Whether it is part of a character, from a tokenizer that does not tell which bytes."""
    return token.data is None and REPLACEMENT in token.text


def _named_alternatives(token: ScoredToken, taken: Iterable[str] = ()) -> list[tuple[str, ScoredToken]]:
    """Two tokens may read the same. The later one then goes by its id, in vLLM's form."""
    names, named = set(taken), []
    for alternative in token.alternatives:
        name = _name(bytes_of(alternative))
        if name in names or _is_unknown(alternative):
            name = f"token_id:{alternative.token_id}"
        names.add(name)
        named.append((name, alternative))
    return named


def _top_logprobs(name: str, token: ScoredToken) -> dict[str, float | None] | None:
    if token.logprob is None:
        return None
    top = {
        name if one.token_id == token.token_id else its_name: one.logprob
        for its_name, one in _named_alternatives(token, taken=[name])
    }
    return top | {name: token.logprob}


def completion_logprobs(tokens: Sequence[AlignedToken]) -> Document:
    """Every token has an entry, even with no part in the text: evaluation harnesses find a token by its position."""
    names = [_name(one.data) for one in tokens]
    return {
        "tokens": names,
        "token_logprobs": [one.token.logprob for one in tokens],
        "top_logprobs": [_top_logprobs(name, one.token) for name, one in zip(names, tokens, strict=True)],
        "text_offset": [one.offset for one in tokens],
    }


def _entry(name: str, token: ScoredToken, data: bytes) -> Document:
    return {"token": name, "logprob": token.logprob, "bytes": None if _is_unknown(token) else list(data)}


def chat_logprobs(tokens: Sequence[AlignedToken]) -> Document:
    """Only the tokens of the content."""
    content = [
        _entry(_name(data), token, data)
        | {"top_logprobs": [_entry(name, one, bytes_of(one)) for name, one in _named_alternatives(token)]}
        for token, data, _ in tokens
        if data
    ]
    return {"content": content}
