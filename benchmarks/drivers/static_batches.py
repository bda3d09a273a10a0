"""Drive `generate()` with left-padded batches, each as large as the number of clients. Argument: the model folder."""

import sys
import time
from collections.abc import Sequence
from typing import Any

import torch
import transformers

from benchmarks.drivers.protocol import serve
from rollserve.client.stats import Trace
from rollserve.client.workloads import BenchRequest


class StepClock:
    """A streamer that notes when `generate()` hands it something: first the prompts, then each step's tokens."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _tokens: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        del self.times[0]


class StaticBatches:
    version = f"transformers {transformers.__version__}, torch {torch.__version__}"
    settings = "in process; float32, static left-padded batches of as many requests as there are clients"

    def __init__(self, folder: str, dtype: torch.dtype = torch.float32, device: str | None = None) -> None:
        self._model: Any = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, device_map=device)
        self._tokenizer: Any = transformers.AutoTokenizer.from_pretrained(folder, padding_side="left")
        self._tokenizer.pad_token = self._tokenizer.pad_token or self._tokenizer.eos_token

    def answer(self, requests: Sequence[BenchRequest], clients: int) -> list[Trace]:
        batches = (requests[start : start + clients] for start in range(0, len(requests), clients))
        return [trace for batch in batches for trace in self._generate(batch)]

    def _generate(self, batch: Sequence[BenchRequest]) -> list[Trace]:
        sent_at, clock = time.perf_counter(), StepClock()
        inputs = self._tokenizer([request.prompt for request in batch], padding=True, return_tensors="pt")
        inputs = inputs.to(self._model.device)
        steps = max(request.new_tokens for request in batch)
        with torch.inference_mode():
            self._model.generate(**inputs, do_sample=False, min_new_tokens=steps, max_new_tokens=steps, streamer=clock)
        traces = []
        for request, mask in zip(batch, inputs["attention_mask"], strict=True):
            # A short request rides along to the end of its batch, but only the tokens it asked for count.
            token_times = clock.times[: request.new_tokens]
            traces.append(Trace(sent_at, token_times, int(mask.sum()), len(token_times)))
        return traces


if __name__ == "__main__":
    serve(lambda: StaticBatches(sys.argv[1]))
