"""Drive llama.cpp in a closed loop, batching continuously through the batch API of llama-cpp-python.

Arguments: the GGUF file, the checkpoint's tokenizer.json, and the context's settings as JSON.
"""

import json
import os
import sys
import time
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path

import llama_cpp  # type: ignore[import-not-found, unused-ignore]
import numpy
from tokenizers import Tokenizer

from benchmarks.drivers.protocol import serve
from rollserve.client.stats import Trace
from rollserve.client.workloads import BenchRequest

SLOTS, SLOT_TOKENS, STEP_TOKENS = 16, 768, 512
PREFIX_SLOT = SLOTS  # One more sequence, which holds what all prompts begin with.
MIN_SHARED_TOKENS = 32  # A shorter prefix is not worth a copy.


@dataclass
class Slot:
    """A request that is running as one of llama.cpp's sequences."""

    id: int
    tokens: list[int]
    """The prompt, and then the answer so far."""
    computed: int = 0
    new_tokens: int = 0
    sent_at: float = 0
    token_times: list[float] = field(default_factory=list)

    def trace(self) -> Trace:
        return Trace(self.sent_at, self.token_times, len(self.tokens) - len(self.token_times), len(self.token_times))


class LlamaCppBatches:
    def __init__(self, weights: str, tokenizer: str, tuning: Mapping[str, int]) -> None:
        llama_cpp.llama_backend_init()
        model = llama_cpp.llama_model_load_from_file(os.fsencode(weights), llama_cpp.llama_model_default_params())
        params = llama_cpp.llama_context_default_params()
        params.n_seq_max, params.n_ctx = SLOTS + 1, (SLOTS + 1) * SLOT_TOKENS
        params.n_batch = params.n_ubatch = STEP_TOKENS
        for name, value in tuning.items():
            setattr(params, name, value)
        self._context = model and llama_cpp.llama_init_from_model(model, params)
        if not self._context:
            sys.exit(f"Error: llama.cpp cannot load {weights}")
        self._cache = llama_cpp.llama_get_memory(self._context)
        self._batch = llama_cpp.llama_batch_init(STEP_TOKENS, 0, 1)
        self._vocab_size = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))
        self._tokenizer = Tokenizer.from_file(tokenizer)
        self.version = f"llama-cpp-python {llama_cpp.__version__}"
        self.settings = (
            f"the batch API in process, compiled for this CPU; {Path(weights).stem} weights, f16 KV cache; "
            f"{STEP_TOKENS} tokens a step; a shared prefix is computed once and copied; "
            + ", ".join(f"`{name}={value}`" for name, value in tuning.items())
        )

    def answer(self, requests: Sequence[BenchRequest], clients: int) -> list[Trace]:
        return [slot.trace() for slot in self.generate(requests, clients)]

    def generate(self, requests: Sequence[BenchRequest], clients: int) -> list[Slot]:
        llama_cpp.llama_memory_clear(self._cache, False)
        free = deque((index, time.perf_counter()) for index in range(clients))  # Each slot, and since when.
        prompts = [self._tokenizer.encode(request.prompt).ids for request in requests]
        shared = self._compute_shared_prefix(prompts)
        waiting = deque(zip(prompts, requests, strict=True))
        started: list[Slot] = []
        running: list[Slot] = []
        while waiting or running:
            while waiting and free:
                (index, sent_at), (prompt, request) = free.popleft(), waiting.popleft()
                if shared:
                    llama_cpp.llama_memory_seq_cp(self._cache, PREFIX_SLOT, index, -1, -1)
                started.append(Slot(index, prompt, shared, request.new_tokens, sent_at))
                running.append(started[-1])
            self._step(running)
            for slot in [slot for slot in running if len(slot.token_times) == slot.new_tokens]:
                running.remove(slot)
                llama_cpp.llama_memory_seq_rm(self._cache, slot.id, -1, -1)
                free.append((slot.id, time.perf_counter()))
        return started

    def _compute_shared_prefix(self, prompts: list[list[int]]) -> int:
        """Returns its length. The API has no prefix cache, so this gives llama.cpp the best that one could do."""
        columns = zip(*(prompt[:-1] for prompt in prompts), strict=False)
        prefix = Slot(PREFIX_SLOT, [ids[0] for ids in takewhile(lambda ids: len(set(ids)) == 1, columns)])
        while len(prefix.tokens) >= MIN_SHARED_TOKENS and prefix.computed < len(prefix.tokens):
            self._step([prefix])
        return prefix.computed

    def _step(self, slots: list[Slot]) -> None:
        """One forward pass. Decoding slots go first, and prompts fill the rest of the batch."""
        batch, size, to_sample = self._batch, 0, []
        # With a cache for each sequence, llama.cpp computes sequences together only while their ids ascend by one.
        for slot in sorted(slots, key=lambda slot: (not slot.token_times, slot.id)):
            for token in slot.tokens[slot.computed : slot.computed + STEP_TOKENS - size]:
                batch.token[size], batch.pos[size], batch.logits[size] = token, slot.computed, False
                batch.n_seq_id[size], batch.seq_id[size][0] = 1, slot.id
                size, slot.computed = size + 1, slot.computed + 1
            if slot.new_tokens and slot.computed == len(slot.tokens):
                batch.logits[size - 1] = True
                to_sample.append((slot, size - 1))
        batch.n_tokens = size
        if status := llama_cpp.llama_decode(self._context, batch):
            sys.exit(f"Error: llama_decode returned {status}")
        for slot, row in to_sample:
            logits = numpy.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(self._context, row), (self._vocab_size,))
            slot.tokens.append(int(logits.argmax()))
            slot.token_times.append(time.perf_counter())


if __name__ == "__main__":
    serve(lambda: LlamaCppBatches(sys.argv[1], sys.argv[2], json.loads(sys.argv[3])))
