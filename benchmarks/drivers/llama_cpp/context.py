"""A model in llama.cpp, and a context that runs batches of tokens through it."""

import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import llama_cpp  # type: ignore[import-not-found, unused-ignore]
import numpy
from numpy.typing import NDArray

_CACHE_PADDING = 256  # llama.cpp rounds each sequence's cache to a multiple of this.


class Token(NamedTuple):
    id: int
    position: int
    sequence: int
    wants_logits: bool


def padded(length: int) -> int:
    return length + -length % _CACHE_PADDING


def load_model(file: str) -> Any:
    llama_cpp.llama_backend_init()
    model = llama_cpp.llama_model_load_from_file(os.fsencode(file), llama_cpp.llama_model_default_params())
    return model or sys.exit(f"Error: llama.cpp cannot load {file}")


class Context:
    def __init__(self, model: Any, sequences: int, length: int, tuning: Mapping[str, int]) -> None:
        """With room for `sequences` of `length` tokens each. `tuning` sets fields of `llama_context_params`."""
        params = llama_cpp.llama_context_default_params()
        params.n_seq_max, params.n_ctx = sequences, sequences * padded(length)
        for name, value in tuning.items():
            setattr(params, name, value)
        params.n_batch = params.n_ubatch
        self.step_tokens: int = min(params.n_ubatch, params.n_ctx)
        self._context = llama_cpp.llama_init_from_model(model, params) or sys.exit("Error: llama.cpp made no context")
        self._cache = llama_cpp.llama_get_memory(self._context)
        self._batch = llama_cpp.llama_batch_init(self.step_tokens, 0, 1)
        self._vocabulary_size = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))

    def decode(self, tokens: Sequence[Token]) -> list[NDArray[numpy.float32]]:
        """The logits that were asked for, which stay valid until the next call."""
        batch = self._batch
        batch.n_tokens = len(tokens)
        for row, token in enumerate(tokens):
            batch.token[row], batch.pos[row], batch.logits[row] = token.id, token.position, token.wants_logits
            batch.n_seq_id[row], batch.seq_id[row][0] = 1, token.sequence
        if status := llama_cpp.llama_decode(self._context, batch):
            sys.exit(f"Error: llama_decode returned {status}")
        rows = (
            llama_cpp.llama_get_logits_ith(self._context, row) for row, one in enumerate(tokens) if one.wants_logits
        )
        return [numpy.ctypeslib.as_array(row, (self._vocabulary_size,)) for row in rows]

    def copy(self, source: int, target: int) -> None:
        llama_cpp.llama_memory_seq_cp(self._cache, source, target, -1, -1)

    def truncate(self, sequence: int, length: int) -> None:
        llama_cpp.llama_memory_seq_rm(self._cache, sequence, length, -1)

    def clear(self) -> None:
        llama_cpp.llama_memory_clear(self._cache, False)

    def close(self) -> None:
        llama_cpp.llama_batch_free(self._batch)
        llama_cpp.llama_free(self._context)
