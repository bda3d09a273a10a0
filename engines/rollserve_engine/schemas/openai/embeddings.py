"""OpenAI's embeddings: the request and the reply."""

import base64
import struct
from collections.abc import Sequence
from dataclasses import dataclass

from ..fields import Fields, show
from ..rendering import Document
from ..request import InvalidRequest

MAX_INPUTS = 2048  # as at OpenAI
ENCODINGS = ("float", "base64")


@dataclass(frozen=True)
class EmbeddingRequest:
    inputs: list[str | list[int]]
    model: str
    dimensions: int | None
    encoding: str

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
        return base64.b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode()


def asks_for_embeddings(document: object) -> bool:
    """Whether a body is in OpenAI's form rather than DJL's, which has `inputs`."""
    return isinstance(document, dict) and "inputs" not in document and bool(document.keys() & {"input", "model"})


def parse_embeddings(body: Fields, width: int) -> EmbeddingRequest:
    """`width` is the length of the model's vectors."""
    body.find("user")
    encoding = body.text("encoding_format") or "float"
    if encoding not in ENCODINGS:
        raise InvalidRequest(f"`encoding_format` must be float or base64, not {show(encoding)}", "encoding_format")
    dimensions = body.integer("dimensions", minimum=1, maximum=width)
    if [] in (inputs := body.prompts("input", MAX_INPUTS)):
        raise InvalidRequest(f"`input` has no token ids at index {inputs.index([])}", "input")
    return EmbeddingRequest(inputs, body.text("model") or "", dimensions, encoding)
