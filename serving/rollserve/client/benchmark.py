"""`rollserve bench`'s run of a workload on any server, with notes on what limits the figures."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from .http import ClientError
from .load_generator import EXACT_LENGTH, WITH_USAGE, BenchTarget, generate_load
from .stats import Speed, Trace, summarize
from .workloads import COMMON_WORDS, BenchRequest, Workload

_PROBE = BenchRequest("Count from one to ten: one, two,", 9, 4)
_OPTIONAL_FIELDS: list[list[str]] = [[], [*EXACT_LENGTH], [*WITH_USAGE], [*EXACT_LENGTH, *WITH_USAGE]]
_BAD_REQUEST = (400, 422)


@dataclass(frozen=True)
class WorkloadResult:
    workload: Workload
    answered: int
    failures: dict[str, int]
    """How many requests failed for each reason."""
    prompt_tokens: int | None
    output_tokens: int
    counted_from: str
    """`usage`, or `chunks` if any answer had none."""
    speed: Speed
    notes: list[str]


def negotiate(target: BenchTarget) -> tuple[BenchTarget, list[str]]:
    """Send one short request, which also warms the server up. Returns the fields that the server rejects."""
    errors = []
    for dropped in _OPTIONAL_FIELDS:
        plainer = replace(target, fields={name: value for name, value in target.fields.items() if name not in dropped})
        failures = generate_load(plainer, [_PROBE], 1).failures
        if not failures:
            return plainer, dropped
        errors += failures
        if failures[0].status not in _BAD_REQUEST:
            break
    raise ClientError(f"a first request to {target.path} failed: {errors[-1]}")


def run_workload(target: BenchTarget, workload: Workload, seed: int) -> WorkloadResult:
    requests = workload.draw(COMMON_WORDS, seed)
    traces, failures, seconds = generate_load(target, requests, workload.clients)
    has_usage = all(trace.prompt_tokens is not None for trace in traces)
    return WorkloadResult(
        workload=workload,
        answered=len(traces),
        failures=dict(Counter(map(str, failures)).most_common()),
        prompt_tokens=sum(trace.prompt_tokens or 0 for trace in traces) if has_usage else None,
        output_tokens=sum(trace.new_tokens for trace in traces),
        counted_from="usage" if has_usage else "chunks",
        speed=summarize(traces, seconds),
        notes=_notes(requests, traces, has_usage),
    )


def _notes(requests: Sequence[BenchRequest], traces: Sequence[Trace], has_usage: bool) -> list[str]:
    tokens, chunks = sum(trace.new_tokens for trace in traces), sum(len(trace.token_times) for trace in traces)
    if not has_usage:
        return ["The server reported no usage, so chunks are counted. If they hold several tokens, it is faster."]
    notes = []
    # Whichever requests failed, the others asked for no less than this.
    asked = sum(sorted(request.new_tokens for request in requests)[: len(traces)])
    if tokens < asked:
        notes.append(f"Answers ended early, at {tokens / asked:.0%} of the tokens asked for: this was less work.")
    if tokens > chunks:
        notes.append(f"A chunk held {tokens / chunks:.2f} tokens on average. Gaps are between chunks.")
    return notes
