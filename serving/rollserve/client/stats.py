"""From traces to throughput and latency."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Self


@dataclass(frozen=True)
class Trace:
    """One answered request. Times are seconds on any one clock; the counts are the server's own."""

    sent_at: float
    token_times: list[float]
    """When each chunk of output came. A server may put several tokens in one."""
    prompt_tokens: int | None
    """None if the server reported no usage. `new_tokens` then counts chunks."""
    new_tokens: int


@dataclass(frozen=True)
class Percentiles:
    """In seconds."""

    p50: float
    p90: float
    p99: float
    max: float

    @classmethod
    def of(cls, values: Sequence[float]) -> Self | None:
        ordered = sorted(values)
        return cls(*(percentile(ordered, percent) for percent in (50, 90, 99, 100))) if ordered else None


@dataclass(frozen=True)
class Speed:
    seconds: float
    tokens_per_second: float
    first_token: Percentiles | None
    gap: Percentiles | None
    """Between one chunk of an answer and the next."""
    per_token: Percentiles | None
    """Each answer's mean after its first token, which does not depend on how tokens are put into chunks."""
    request: Percentiles | None


def summarize(traces: Sequence[Trace], seconds: float | None = None) -> Speed:
    """Throughput includes prefill. By default its `seconds` run from the first request to the last token."""
    seconds = seconds or max(trace.token_times[-1] for trace in traces) - min(trace.sent_at for trace in traces)
    streamed = [trace for trace in traces if len(trace.token_times) > 1 and trace.new_tokens > 1]
    return Speed(
        seconds=seconds,
        tokens_per_second=sum(trace.new_tokens for trace in traces) / seconds,
        first_token=Percentiles.of([trace.token_times[0] - trace.sent_at for trace in traces]),
        gap=Percentiles.of([later - earlier for trace in traces for earlier, later in pairwise(trace.token_times)]),
        per_token=Percentiles.of(
            [(one.token_times[-1] - one.token_times[0]) / (one.new_tokens - 1) for one in streamed]
        ),
        request=Percentiles.of([trace.token_times[-1] - trace.sent_at for trace in traces]),
    )


def percentile(ordered: Sequence[float], percent: float) -> float:
    """Interpolates between the two nearest values."""
    position = (len(ordered) - 1) * percent / 100
    below, above = ordered[math.floor(position)], ordered[math.ceil(position)]
    return below + (above - below) * (position % 1)
