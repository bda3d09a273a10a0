"""Drive OpenVINO GenAI's `ContinuousBatchingPipeline` in a closed loop.

Arguments: the exported model's folder, the name of its weights' format, and settings as JSON. Those in capitals are
properties of the device, and the others are the scheduler's.
"""

import itertools
import json
import sys
import time
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib import metadata
from typing import Any

import openvino  # type: ignore[import-not-found, unused-ignore]
import openvino_genai  # type: ignore[import-not-found, unused-ignore]

from benchmarks.drivers.protocol import serve
from rollserve.client.stats import Trace
from rollserve.client.workloads import BenchRequest


@dataclass
class RunningRequest:
    handle: Any
    sent_at: float
    prompt_tokens: int
    token_times: list[float] = field(default_factory=list)

    def collect(self, now: float) -> None:
        while self.handle.can_read():
            for output in self.handle.read().values():
                self.token_times += [now] * len(output.generated_ids)

    def is_running(self) -> bool:
        return bool(self.handle.get_status() == openvino_genai.GenerationStatus.RUNNING)

    def trace(self) -> Trace:
        return Trace(self.sent_at, self.token_times, self.prompt_tokens, len(self.token_times))


class Pipeline:
    def __init__(self, folder: str, weights: str, settings: Mapping[str, int | str]) -> None:
        default = openvino.Core().get_property("CPU", "INFERENCE_PRECISION_HINT").get_type_name()
        arithmetic = settings.get("INFERENCE_PRECISION_HINT", default)
        # The default 8-bit cache is lossy, and is no faster on short contexts.
        cache = "bf16" if arithmetic == "bf16" else "f16"
        settings = {"INFERENCE_PRECISION_HINT": arithmetic, "KV_CACHE_PRECISION": cache, **settings}
        properties = {name: str(value) for name, value in settings.items() if name.isupper()}
        scheduler = openvino_genai.SchedulerConfig()
        for name in settings.keys() - properties:
            setattr(scheduler, name, settings[name])
        self._pipeline = openvino_genai.ContinuousBatchingPipeline(folder, scheduler, "CPU", properties)
        self._tokenizer = self._pipeline.get_tokenizer()
        self._request_ids = itertools.count()
        self.version = metadata.version("openvino-genai")
        self.settings = f"`ContinuousBatchingPipeline` in process; {weights} weights; " + ", ".join(
            f"`{name}={value}`" for name, value in settings.items()
        )

    def answer(self, requests: Sequence[BenchRequest], clients: int) -> list[Trace]:
        waiting = deque(requests)
        started: list[RunningRequest] = []
        running: list[RunningRequest] = []
        while waiting or running:
            while waiting and len(running) < clients:
                started.append(self._submit(waiting.popleft()))
                running.append(started[-1])
            self._pipeline.step()
            now = time.perf_counter()
            for request in running:
                request.collect(now)
            running = [request for request in running if request.is_running()]
        return [request.trace() for request in started]

    def _submit(self, request: BenchRequest) -> RunningRequest:
        sent_at = time.perf_counter()
        config = openvino_genai.GenerationConfig(
            max_new_tokens=request.new_tokens, ignore_eos=True, do_sample=False, apply_chat_template=False
        )
        token_ids = self._tokenizer.encode(request.prompt).input_ids
        handle = self._pipeline.add_request(next(self._request_ids), token_ids, config)
        return RunningRequest(handle, sent_at, token_ids.size)


if __name__ == "__main__":
    serve(lambda: Pipeline(sys.argv[1], sys.argv[2], json.loads(sys.argv[3])))
