"""`/tokenize` in vLLM's and TGI's forms, and vLLM's `/detokenize`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from .fields import Fields, checked_ids, checked_text, show
from .request import InvalidRequest

ROUTE_PROPERTY = "x-tokenizer-route"  # tells the built-in handler that a call is for its tokenizer, and not its task
MAX_TEXT = 1_000_000  # characters, and also ids


def reject_unread(body: Fields) -> None:
    body.find("model")
    if unknown := body.unread():
        raise InvalidRequest(f"{show(unknown[0])} is not a field of this route", unknown[0][:60])


def read_ids(body: Fields) -> list[int]:
    ids = checked_ids("tokens", body.find("tokens")[1])
    if len(ids) > MAX_TEXT:
        raise InvalidRequest(f"`tokens` has {len(ids)} ids; the limit is {MAX_TEXT}", "tokens")
    reject_unread(body)
    return ids


@dataclass(frozen=True)
class TokenizeRequest:
    text: str = ""  # empty for a chat
    add_special_tokens: bool = True
    as_tgi: bool = False
    with_pieces: bool = False

    @classmethod
    def read(cls, body: Fields) -> Self:
        name, text = body.find("prompt", "inputs")
        if not isinstance(text, str):
            raise InvalidRequest(f"`{name}` must be a string, not {show(text)}", name)
        if len(text) > MAX_TEXT:
            raise InvalidRequest(f"`{name}` has {len(text)} characters; the limit is {MAX_TEXT}", name)
        body.nested("parameters").refuse("truncate")  # TGI's others are about what is generated.
        special, pieces = body.flag("add_special_tokens") is not False, bool(body.flag("return_token_strs"))
        body.find("add_generation_prompt")  # vLLM's clients send it with a plain text too.
        reject_unread(body)
        return cls(text and checked_text(name, text), special, name == "inputs", pieces)

    def reply(
        self, ids: list[int], pieces: list[str], offsets: Sequence[Sequence[int]] | None, max_length: int | None
    ) -> Any:
        if not self.as_tgi:
            spelled = pieces if self.with_pieces else None
            return {"count": len(ids), "max_model_len": max_length, "tokens": ids, "token_strs": spelled}
        if offsets is None:
            raise InvalidRequest("this model's tokenizer gives no offsets; send the text as `prompt`", "inputs")
        return [
            {"id": id, "text": self.text[start:stop], "start": start, "stop": stop}
            for id, (start, stop) in zip(ids, offsets, strict=True)
        ]
