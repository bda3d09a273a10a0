"""Drive llama.cpp in a closed loop, batching continuously through the batch API of llama-cpp-python.

Arguments: the GGUF file, the checkpoint's tokenizer.json, and the context's settings as JSON.
"""

import json
import sys
import time
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path

import llama_cpp  # type: ignore[import-not-found, unused-ignore]
from tokenizers import Tokenizer

from benchmarks.drivers.llama_cpp.context import Context, Token, load_model, padded
from benchmarks.drivers.protocol import serve
from rollserve.client.stats import Trace
from rollserve.client.workloads import BenchRequest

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


def shared_prefix(prompts: list[list[int]]) -> list[int]:
    columns = zip(*(prompt[:-1] for prompt in prompts), strict=False)
    prefix = [ids[0] for ids in takewhile(lambda ids: len(set(ids)) == 1, columns)]
    return prefix if len(prompts) > 1 and len(prefix) >= MIN_SHARED_TOKENS else []


class LlamaCppBatches:
    """The API has no prefix cache, so this gives llama.cpp the best that one could do.

    What all of a job's prompts begin with is computed once, and a lone prompt that comes again is not computed again.
    """

    def __init__(self, weights: str, tokenizer: str, tuning: Mapping[str, int]) -> None:
        self._model, self._tuning = load_model(weights), tuning
        self._size = (1, padded(1))
        self._context = Context(self._model, *self._size, tuning)
        self._last_prompts: list[list[int]] = []
        self._tokenizer = Tokenizer.from_file(tokenizer)
        self.version = f"llama-cpp-python {llama_cpp.__version__}"
        self.settings = f"the batch API in process, compiled for this CPU; {Path(weights).stem} weights; " + ", ".join(
            f"`{name}={value}`" for name, value in tuning.items()
        )

    def answer(self, requests: Sequence[BenchRequest], clients: int) -> list[Trace]:
        return [slot.trace() for slot in self.generate(requests, clients)]

    def generate(self, requests: Sequence[BenchRequest], clients: int) -> list[Slot]:
        prompts = [self._tokenizer.encode(request.prompt).ids for request in requests]
        # One more sequence than there are clients holds the prefix.
        prefix = Slot(clients, shared_prefix(prompts))
        self._fit(clients + bool(prefix.tokens), padded(max(one.prompt_tokens + one.new_tokens for one in requests)))
        cached = len(prompts[0]) - 1 if self._last_prompts == prompts[:1] == prompts else 0
        self._last_prompts = prompts
        if not cached:
            self._context.clear()
        free = deque((index, time.perf_counter()) for index in range(clients))  # Each slot, and since when.
        while prefix.computed < len(prefix.tokens):
            self._step([prefix])
        waiting = deque(zip(prompts, requests, strict=True))
        started: list[Slot] = []
        running: list[Slot] = []
        while waiting or running:
            while waiting and free:
                (index, sent_at), (prompt, request) = free.popleft(), waiting.popleft()
                if prefix.tokens:
                    self._context.copy(prefix.id, index)
                started.append(Slot(index, list(prompt), prefix.computed or cached, request.new_tokens, sent_at))
                running.append(started[-1])
            self._step(running)
            for slot in [slot for slot in running if len(slot.token_times) == slot.new_tokens]:
                running.remove(slot)
                self._context.truncate(slot.id, len(prompts[0]) - 1 if len(prompts) == 1 else 0)
                free.append((slot.id, time.perf_counter()))
        return started

    def _fit(self, sequences: int, length: int) -> None:
        """Before the clock starts, since a user would have sized the context for the job."""
        if (sequences, length) != self._size:
            self._context.close()
            self._context = Context(self._model, sequences, length, self._tuning)
            self._size, self._last_prompts = (sequences, length), []

    def _step(self, slots: list[Slot]) -> None:
        """One forward pass. Decoding slots go first, and prompts fill the rest of the batch."""
        batch: list[Token] = []
        to_sample = []
        # With a cache for each sequence, llama.cpp computes sequences together only while their ids ascend by one.
        for slot in sorted(slots, key=lambda slot: (not slot.token_times, slot.id)):
            for token in slot.tokens[slot.computed : slot.computed + self._context.step_tokens - len(batch)]:
                is_sampled = slot.new_tokens > 0 and slot.computed == len(slot.tokens) - 1
                batch.append(Token(token, slot.computed, slot.id, is_sampled))
                slot.computed += 1
                if is_sampled:
                    to_sample.append(slot)
        for slot, logits in zip(to_sample, self._context.decode(batch), strict=True):
            slot.tokens.append(int(logits.argmax()))
            slot.token_times.append(time.perf_counter())


if __name__ == "__main__":
    serve(lambda: LlamaCppBatches(sys.argv[1], sys.argv[2], json.loads(sys.argv[3])))
