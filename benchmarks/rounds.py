"""Alternate the contenders, round after round, on the same requests.

Only one contender's process exists at a time. An idle one therefore costs nothing, every round begins with cold
caches, and every round measures a load.
"""

import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict

import jsonlines

from benchmarks.contenders.base import Contender
from benchmarks.errors import BenchmarkError
from benchmarks.memory import PeakMemory, forget_peaks
from benchmarks.results import Load, Results, Timing
from benchmarks.stats import summarize
from benchmarks.traffic import Request, Trace
from benchmarks.vocabulary import Vocabulary
from benchmarks.workloads import FIRST_TOKEN, WARM_UP, Workload

# Short-lived helpers, such as a compiler, come and go during a load. Under a workload the sampler must stay cheap.
_LOAD_SAMPLE_SECONDS = 0.05
_WORKLOAD_SAMPLE_SECONDS = 1.0


class Rounds:
    """Adds each measurement to `results`, and writes it to `records` at once so that a failure loses none."""

    def __init__(
        self, workloads: Sequence[Workload], vocabulary: Vocabulary, results: Results, records: jsonlines.Writer
    ) -> None:
        self._workloads = workloads
        self._vocabulary = vocabulary
        self._results = results
        self._records = records

    def run(self, contenders: Mapping[str, Contender], rounds: int) -> None:
        for number, name in running_order(list(contenders), rounds):
            try:
                self._take_turn(number, name, contenders[name])
            except BenchmarkError as error:
                raise BenchmarkError(f"{name}, round {number}: {error}") from error

    def _take_turn(self, number: int, name: str, contender: Contender) -> None:
        launched_at = time.perf_counter()
        pid = contender.start()
        try:
            with PeakMemory(pid, _LOAD_SAMPLE_SECONDS) as peak:
                description = contender.wait_until_loaded()
                # Some engines touch their weights only when first asked, which is still part of loading them.
                contender.answer(FIRST_TOKEN.draw(self._vocabulary, number), FIRST_TOKEN.clients)
            load = Load(number, name, description, time.perf_counter() - launched_at, peak.bytes)
            self._results.loads.append(load)
            self._records.write({"kind": "load", **asdict(load)})
            contender.answer(WARM_UP.draw(self._vocabulary, number), WARM_UP.clients)
            for workload in self._workloads:
                self._time(number, name, contender, pid, workload)
        finally:
            contender.stop()

    def _time(self, number: int, name: str, contender: Contender, pid: int, workload: Workload) -> None:
        requests = workload.draw(self._vocabulary, seed=number)
        forget_peaks(pid)
        cpu_before = time.process_time()
        with PeakMemory(pid, _WORKLOAD_SAMPLE_SECONDS) as peak:
            traces = contender.answer(requests, workload.clients)
        cpu_seconds = time.process_time() - cpu_before
        check_token_counts(requests, traces)
        timing = Timing(number, name, workload.name, summarize(traces), peak.bytes, cpu_seconds)
        self._results.timings.append(timing)
        self._records.write({"kind": "timing", **asdict(timing), "traces": [asdict(trace) for trace in traces]})
        rate = timing.speed.tokens_per_second
        print(f"round {number}  {name:<18} {workload.name:<7} {rate:7.1f} tokens/s", file=sys.stderr)


def running_order(names: list[str], rounds: int) -> Iterator[tuple[int, str]]:
    """The order rotates, so that a drift in the machine's speed does not always favour the same contender."""
    for index in range(rounds):
        first = index % len(names)
        yield from ((index + 1, name) for name in names[first:] + names[:first])


def check_token_counts(requests: Sequence[Request], traces: Sequence[Trace]) -> None:
    """A contender that read or wrote a different number of tokens did different work."""
    if len(traces) != len(requests):
        raise BenchmarkError(f"{len(traces)} answers came for {len(requests)} requests")
    for request, trace in zip(requests, traces, strict=True):
        if (trace.prompt_tokens, trace.new_tokens) != (request.prompt_tokens, request.new_tokens):
            raise BenchmarkError(
                f"a request of {request.prompt_tokens} prompt and {request.new_tokens} new tokens "
                f"was answered with {trace.prompt_tokens} and {trace.new_tokens}"
            )
