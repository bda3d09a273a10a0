"""The lines of a streamed completion or chat completion."""

import json
from dataclasses import dataclass

from .endpoint import Endpoint
from .http import ClientError

CUT_OFF = "the stream was cut off before its end"
NO_STREAM = "the server's answer held no stream of tokens"


@dataclass(frozen=True, slots=True)
class StreamChunk:
    text: str = ""
    reasoning: str = ""
    has_choice: bool = False
    names_role: bool = False
    finish_reason: str | None = None
    usage: tuple[int, int] | None = None
    """Prompt tokens and new tokens."""

    @property
    def is_empty(self) -> bool:
        return not (self.text or self.reasoning)


DONE = StreamChunk()


def read_chunk(line: bytes, endpoint: Endpoint) -> StreamChunk | None:
    """None for a line that carries no data. Raises for an error record."""
    if not line.startswith(b"data:") or not (data := line[5:].strip()):
        return None
    if data == b"[DONE]":
        return DONE
    try:
        document = json.loads(data)
        if document.get("error"):
            raise ClientError(f"the stream ended in an error: {endpoint.reason(document)}")
        choice, usage = (document.get("choices") or [{}])[0], document.get("usage") or {}
        delta, new_tokens = choice.get("delta") or {}, usage.get("completion_tokens")
        return StreamChunk(
            text=str(choice.get("text") or delta.get("content") or ""),
            reasoning=str(delta.get("reasoning_content") or delta.get("reasoning") or ""),
            has_choice=bool(choice),
            names_role="role" in delta,
            finish_reason=choice.get("finish_reason"),
            usage=(int(usage["prompt_tokens"]), int(new_tokens)) if new_tokens else None,
        )
    except (ValueError, AttributeError, LookupError, TypeError):
        shown = endpoint.reason(data.decode(errors="replace"))
        raise ClientError(f"the stream held a line that is not in OpenAI's format: {shown}") from None
