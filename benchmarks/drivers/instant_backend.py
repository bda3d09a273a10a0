"""A back end whose steps cost nothing: every sequence gets one word, with no torch work."""

from collections.abc import Sequence
from typing import Any, Self

import torch

from rollserve_engine.generation.backend import Backend, Capacity, Report, Result
from rollserve_engine.generation.sequence import Chunk
from rollserve_engine.generation.tokenizer import Tokenizer
from rollserve_engine.protocol.config import EngineConfig

WORDS = (" the", " quick", " brown", " fox", " jumps", " over", " lazy", " dogs")


class WordTokenizer:
    all_special_ids = ()

    def __init__(self) -> None:
        self.added_tokens_decoder: dict[int, Any] = {}

    def get_vocab(self) -> dict[str, int]:
        return {word: index for index, word in enumerate(WORDS)}

    def encode(self, text: str, **_options: object) -> list[int]:
        return [len(word) % len(WORDS) for word in text.split()]

    def decode(self, ids: Sequence[int], **_options: object) -> str:
        return "".join([WORDS[index] for index in ids])


class InstantBackend(Backend):
    description = "instant"
    eos_token_ids = frozenset()
    capacity = Capacity(blocks=1 << 16, block_size=16, max_length=4096, prefill_tokens=4096, vocabulary_size=len(WORDS))

    @classmethod
    def load(cls, request: EngineConfig, report: Report) -> Self:
        return cls()

    def __init__(self) -> None:
        self.tokenizer = Tokenizer(WordTokenizer())
        self._logits = torch.zeros(1, len(WORDS))  # Never read, since each result names its best token.
        self._submitted: Sequence[Chunk] = ()

    def submit(self, chunks: Sequence[Chunk]) -> None:
        self._submitted = chunks

    def collect(self) -> list[Result]:
        chunks, self._submitted = self._submitted, ()
        return [
            Result(chunk.id, self._logits, (chunk.start % len(WORDS), -0.5)) if chunk.logit_count else Result(chunk.id)
            for chunk in chunks
        ]
