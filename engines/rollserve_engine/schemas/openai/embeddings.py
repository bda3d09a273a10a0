"""OpenAI's embeddings: the request and the reply."""

import base64
import struct
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from ..fields import Fields, show
from ..rendering import Document
from ..request import InvalidRequest

MAX_INPUTS = 2048  # as at OpenAI
# Each field's values, the default first. The last two are vLLM's, and map to the codes of `struct`.
ENCODINGS = ("float", "base64")
EMBED_DTYPES = {"float32": "f", "float16": "e"}
BYTE_ORDERS = {"native": "<", "little": "<", "big": ">"}
NO_EFFECT = ("user", "request_id", "priority", "cache_salt")


@dataclass(frozen=True)
class EmbeddingRequest:
    inputs: list[str | list[int]]
    model: str
    dimensions: int | None
    encoding: str
    dtype: str
    endianness: str

    def reply(self, vectors: Sequence[list[float]], tokens: int) -> Document:
        data = [
            {"object": "embedding", "index": index, "embedding": self._encode(vector)}
            for index, vector in enumerate(vectors)
        ]
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return {"object": "list", "data": data, "model": self.model, "usage": usage}

    def _encode(self, vector: list[float]) -> list[float] | str:
        if self.encoding == "float":
            return vector
        layout = f"{BYTE_ORDERS[self.endianness]}{len(vector)}{EMBED_DTYPES[self.dtype]}"
        return base64.b64encode(struct.pack(layout, *vector)).decode()


def asks_for_embeddings(document: object) -> bool:
    """Whether a body is in OpenAI's form rather than DJL's, which has `inputs`."""
    return (
        isinstance(document, dict)
        and "inputs" not in document
        and bool(document.keys() & {"input", "model", "messages"})
    )


def parse_embeddings(body: Fields, width: int) -> EmbeddingRequest:
    """`width` is the length of the model's vectors."""
    body.find(*NO_EFFECT)
    body.refuse("messages")
    encoding = _read_choice(body, "encoding_format", ENCODINGS)
    dtype, endianness = _read_choice(body, "embed_dtype", EMBED_DTYPES), _read_choice(body, "endianness", BYTE_ORDERS)
    dimensions = body.integer("dimensions", minimum=1, maximum=width)
    if [] in (inputs := body.prompts("input", MAX_INPUTS)):
        raise InvalidRequest(f"`input` has no token ids at index {inputs.index([])}", "input")
    return EmbeddingRequest(inputs, body.text("model") or "", dimensions, encoding, dtype, endianness)


def _read_choice(body: Fields, name: str, choices: Collection[str]) -> str:
    value = body.text(name) or next(iter(choices))
    if value not in choices:
        raise InvalidRequest(f"`{name}` must be {' or '.join(choices)}, not {show(value)}", name)
    return value
