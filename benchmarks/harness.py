"""One model, the contenders that have it loaded, and the timing of a job on any of them.

A contender stays loaded while others are timed. It is idle then, and each sample records the CPU time that the idle
ones used, so that this can be checked.
"""

import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any

from benchmarks import roofline
from benchmarks.checkpoint import ModelFolder
from benchmarks.contenders.base import Contender
from benchmarks.contenders.processes import PeakMemory, cpu_seconds, reset_peaks
from benchmarks.contenders.registry import PREPARE, Prepare
from benchmarks.contenders.rollserve import Rollserve
from benchmarks.prompts import load_vocabulary
from benchmarks.records import Failure, RunRecords, Sample, Setup
from benchmarks.workspace import BenchmarkError, Workspace
from rollserve.client.stats import Trace, summarize
from rollserve.client.workloads import BenchRequest, WordList, Workload

LOAD = "load"
FIRST_TOKEN = Workload("first token", clients=1, requests=1, own_tokens=(8, 8), new_tokens=(1, 1))

# Short-lived helpers, such as a compiler, come and go during a load. Under a workload the sampler must stay cheap.
_LOAD_SAMPLE_SECONDS = 0.05
_JOB_SAMPLE_SECONDS = 1.0
_SETTLE_SECONDS = 0.2  # An engine's threads spin for a moment after its last step.


@dataclass(frozen=True)
class Run:
    workspace: Workspace
    results: RunRecords
    rounds: int
    contenders: Sequence[str]
    workloads: Sequence[Workload]
    reference: str
    """The small model: the only one for `generate()` and for growth, and the others' draft model."""
    named_peers: Mapping[str, Prepare] = field(default_factory=dict)
    seed: int = 0
    """Added to the round's number, to pick the prompts of `speed`."""


@dataclass
class Harness:
    run: Run
    checkpoint: ModelFolder
    _loaded: dict[str, Contender] = field(default_factory=dict)

    @cached_property
    def vocabulary(self) -> WordList:
        return load_vocabulary(self.checkpoint.tokenizer_file)

    @property
    def is_reference(self) -> bool:
        return self.checkpoint.name == self.run.reference

    def contender(self, name: str, prepare: Prepare | None = None) -> Contender:
        """Loads it on first use."""
        if name not in self._loaded:
            contender = (prepare or self.run.named_peers.get(name) or PREPARE[name])(
                self.run.workspace, self.checkpoint
            )
            first = FIRST_TOKEN.draw(self.vocabulary, 0)
            launched_at = time.perf_counter()
            contender.start()
            self._loaded[name] = contender
            with PeakMemory(contender.pid, _LOAD_SAMPLE_SECONDS) as peak:
                description = contender.wait_until_loaded()
                # Some engines touch their weights only when first asked, which is still part of loading them.
                check_token_counts(first, contender.answer(first, 1))
            self.record(LOAD, name, 1, {"seconds": time.perf_counter() - launched_at, "peak_bytes": peak.bytes})
            self.run.results.add(Setup(self.checkpoint.name, name, **asdict(description)))
        return self._loaded[name]

    def server(self, name: str, prepare: Prepare | None = None) -> Rollserve:
        server = self.contender(name, prepare)
        assert isinstance(server, Rollserve)
        return server

    def stop(self, *names: str) -> None:
        for name in names:
            if contender := self._loaded.pop(name, None):
                contender.stop()

    def stop_all(self) -> None:
        self.stop(*self._loaded)

    def time(
        self, task: str, name: str, number: int, requests: Sequence[BenchRequest], clients: int = 1, shared: int = 0
    ) -> None:
        self.record(task, name, number, *self.measure(name, requests, clients, shared))

    def measure(
        self, name: str, requests: Sequence[BenchRequest], clients: int, shared_tokens: int = 0
    ) -> tuple[dict[str, float], list[Trace]]:
        contender = self.contender(name)
        idle = [other.pid for other in self._loaded.values() if other is not contender]
        time.sleep(_SETTLE_SECONDS)
        reset_peaks(contender.pid)
        idle_before, harness_before = sum(map(cpu_seconds, idle)), time.process_time()
        with PeakMemory(contender.pid, _JOB_SAMPLE_SECONDS) as peak:
            traces = contender.answer(requests, clients)
        figures = {
            "harness_cpu_seconds": time.process_time() - harness_before,
            "idle_cpu_seconds": sum(map(cpu_seconds, idle)) - idle_before,
            "peak_bytes": peak.bytes,
        }
        check_token_counts(requests, traces)
        work = roofline.work(self.checkpoint.shape, requests, clients, shared_tokens)
        return speed_figures(traces) | figures | work, traces

    def record(
        self, task: str, name: str, number: int, figures: Mapping[str, float], traces: Sequence[Trace] = ()
    ) -> None:
        record(self.run.results, Sample(self.checkpoint.name, task, name, number, dict(figures)), traces)

    def record_failure(self, name: str, part: str, error: Exception) -> None:
        print(f"{self.checkpoint.short_name}: {name} failed: {error}", file=sys.stderr)
        self.run.results.add(Failure(self.checkpoint.name, part, name, str(error)))
        self.stop(name)


def record(results: RunRecords, sample: Sample, traces: Sequence[Trace] = ()) -> None:
    """Also shows the sample's first figures, as progress."""
    results.add(sample, [vars(trace) for trace in traces])
    shown = ", ".join(f"{name} {value:.4g}" for name, value in list(sample.figures.items())[:4])
    print(f"  {sample.task} {sample.round}, {sample.contender}: {shown}", file=sys.stderr)


def speed_figures(traces: Sequence[Trace]) -> dict[str, float]:
    figures: dict[str, Any] = {}
    for name, value in asdict(summarize(traces)).items():
        nested = isinstance(value, dict | None)
        figures |= {f"{name}_{part}": each for part, each in (value or {}).items()} if nested else {name: value}
    return figures


def running_order(names: Sequence[str], rounds: int) -> Iterator[tuple[int, str]]:
    for number in range(1, rounds + 1):
        yield from ((number, name) for name in rotated(names, number))


def rotated(names: Sequence[str], number: int) -> list[str]:
    """A round's order, which turns so that a drift in the machine's speed does not always favour the same contender."""
    first = (number - 1) % max(len(names), 1)
    return [*names[first:], *names[:first]]


def check_token_counts(requests: Sequence[BenchRequest], traces: Sequence[Trace]) -> None:
    """A contender that read or wrote a different number of tokens did different work."""
    if len(traces) != len(requests):
        raise BenchmarkError(f"{len(traces)} answers came for {len(requests)} requests")
    for request, trace in zip(requests, traces, strict=True):
        if (trace.prompt_tokens, trace.new_tokens) != (request.prompt_tokens, request.new_tokens):
            raise BenchmarkError(
                f"a request of {request.prompt_tokens} prompt and {request.new_tokens} new tokens "
                f"was answered with {trace.prompt_tokens} and {trace.new_tokens}"
            )
