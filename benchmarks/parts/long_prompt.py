"""A long prompt that arrives among running streams, on default settings."""

import asyncio
import statistics
from collections.abc import Callable, Sequence
from itertools import pairwise

from benchmarks import prompts
from benchmarks.contenders.registry import DEFAULTS
from benchmarks.harness import Harness, check_token_counts
from benchmarks.workspace import BenchmarkError
from rollserve.client.load_generator import TimedRequest, run_timed
from rollserve.client.stats import Trace
from rollserve.client.workloads import Workload

LONG_PROMPT = "long prompt"
STREAMS, PROMPT_TOKENS = 8, 2000
_LONG = Workload(LONG_PROMPT, clients=1, requests=1, own_tokens=(PROMPT_TOKENS, PROMPT_TOKENS), new_tokens=(1, 1))
_STREAM_TOKENS = 1900  # They are cut off long before.
_STEPS_BEFORE, _STEPS_AFTER = 40, 2
_POLL_SECONDS = 0.05


def measure(harness: Harness) -> None:
    server, questions = harness.server(DEFAULTS), prompts.chat(harness.checkpoint, _STREAM_TOKENS)[:STREAMS]
    for number in range(1, harness.run.rounds + 1):
        first, second = (_LONG.draw(harness.vocabulary, 2 * number + index) for index in range(2))
        (alone,) = server.answer(first, 1)
        *streams, long = (TimedRequest(server.target(), request) for request in questions + second)
        run_timed(_send_among(streams, long))
        check_token_counts(first + second, [alone, beside := long.trace()])
        steps = [sorted({arrived_at for arrived_at, _ in stream.arrivals}) for stream in streams]
        figures = gaps_around(steps, beside) | {
            "alone": _time_to_first_token(alone),
            "beside": _time_to_first_token(beside),
        }
        harness.record(
            LONG_PROMPT, DEFAULTS, number, figures, [beside, *(Trace(0, one, None, len(one)) for one in steps)]
        )


def gaps_around(streams: Sequence[Sequence[float]], long: Trace) -> dict[str, float]:
    """`streams` has the times of each stream's steps. Tokens that come together are one step, not a gap of nothing."""
    all_running, gaps = max(times[0] for times in streams), [gap for times in streams for gap in pairwise(times)]
    return {
        "gap_before": statistics.median(
            end - start for start, end in gaps if all_running <= start < end <= long.sent_at
        ),
        "longest_gap": max(end - start for start, end in gaps if end > long.sent_at),
    }


def _time_to_first_token(trace: Trace) -> float:
    return trace.token_times[0] - trace.sent_at


async def _send_among(streams: list[TimedRequest], long: TimedRequest) -> None:
    running = [asyncio.create_task(stream.run()) for stream in streams]

    async def until(condition: Callable[[TimedRequest], bool]) -> None:
        while True:
            for stream, task in zip(streams, running, strict=True):
                if task.done():
                    stream.trace()  # Raises with the reason, if it failed.
                    raise BenchmarkError("a stream ended before the long prompt had been read")
            if all(map(condition, streams)):
                return
            await asyncio.sleep(_POLL_SECONDS)

    try:
        await until(lambda stream: len(stream.arrivals) >= _STEPS_BEFORE)
        await long.run()
        await until(lambda stream: stream.arrivals[-_STEPS_AFTER][0] > long.ended_at)
    finally:
        for task in running:
            task.cancel()
        await asyncio.wait(running)
