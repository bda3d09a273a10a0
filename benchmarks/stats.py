"""From traces to throughput and latency."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from itertools import pairwise

from benchmarks.traffic import Trace


@dataclass(frozen=True)
class Speed:
    """Times are in seconds."""

    tokens_per_second: float
    first_token_median: float
    first_token_p95: float
    gap_median: float
    gap_p99: float


def summarize(traces: Sequence[Trace]) -> Speed:
    """Throughput is output tokens over the time from the first request to the last token, prefill included."""
    elapsed = max(trace.token_times[-1] for trace in traces) - min(trace.sent_at for trace in traces)
    waits = [trace.token_times[0] - trace.sent_at for trace in traces]
    gaps = [later - earlier for trace in traces for earlier, later in pairwise(trace.token_times)]
    return Speed(
        tokens_per_second=sum(trace.new_tokens for trace in traces) / elapsed,
        first_token_median=percentile(waits, 50),
        first_token_p95=percentile(waits, 95),
        gap_median=percentile(gaps, 50),
        gap_p99=percentile(gaps, 99),
    )


def median_speed(speeds: Sequence[Speed]) -> Speed:
    """The median of each figure on its own."""
    return Speed(*(statistics.median(figures) for figures in zip(*map(astuple, speeds), strict=True)))


def percentile(values: Sequence[float], percent: float) -> float:
    """Interpolates between the two nearest values. Not a number if there are none."""
    if not values:
        return math.nan
    ordered = sorted(values)
    position = (len(ordered) - 1) * percent / 100
    below, above = ordered[math.floor(position)], ordered[math.ceil(position)]
    return below + (above - below) * (position % 1)
