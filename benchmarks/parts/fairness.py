"""A short request behind another client's 100 long ones, and what it costs them."""

import asyncio
import statistics
import time
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import partial

from benchmarks.contenders import conversions, rollserve
from benchmarks.contenders.four_bit import Q4_0
from benchmarks.harness import Harness, check_token_counts
from benchmarks.workspace import BenchmarkError
from rollserve.client.load_generator import GREEDY, TimedRequest, run_timed
from rollserve.client.workloads import BenchRequest, Workload

PART = "fairness"
PRECISIONS = SIXTEEN_BITS, _ = "16 bits", Q4_0
LONG = Workload("long", clients=100, requests=100, own_tokens=(64, 64), new_tokens=(1000, 1000))
SHORT = Workload("short", clients=1, requests=64, own_tokens=(16, 16), new_tokens=(16, 16))
SLOTS = 32
_OPTIONS = (rollserve.NO_SPECULATION, f"option.max_rolling_batch_size={SLOTS}", "queue_timeout=600")
_WINDOW_RATIO, _WINDOW_SECONDS = 10, (2, 8)  # A window is so many times a short request alone, within these bounds.
_POLL_SECONDS = 0.05


def measure(harness: Harness) -> None:
    workspace, checkpoint = harness.run.workspace, harness.checkpoint
    for precision in PRECISIONS:
        model = checkpoint.folder if precision == SIXTEEN_BITS else conversions.gguf_file(Q4_0, workspace, checkpoint)
        server = rollserve.serving(model, PART, _OPTIONS, workspace)
        server.start()
        try:
            server.wait_until_loaded()
            run_timed(_Measurement(harness, server).run(precision))
        finally:
            server.stop()


def rate_between(times: Sequence[float], start: float, end: float) -> float:
    """Of the tokens that came at these times. Both ends move back to a step's end, or one step would decide much."""
    first, last = bisect_right(times, start), bisect_right(times, end)
    if not 0 < first < last:
        raise BenchmarkError("no token came in a whole window")
    return (last - first) / (times[last - 1] - times[first - 1])


def _token_times(requests: Sequence[TimedRequest]) -> list[float]:
    arrivals = (arrival for request in requests for arrival in request.arrivals)
    return sorted(arrived_at for arrived_at, piece in arrivals for _ in range(piece.count(b'"text":')))


class _Measurement:
    def __init__(self, harness: Harness, server: rollserve.Rollserve) -> None:
        self._harness, self._server = harness, server
        self._shorts: Iterator[BenchRequest] = iter(SHORT.draw(harness.vocabulary, 0))
        crowd = server.target(GREEDY | {"user": "crowd"})
        self._long = [TimedRequest(crowd, request) for request in LONG.draw(harness.vocabulary, 0)]
        self._sent: list[TimedRequest] = []

    async def _short(self) -> float:
        request = next(self._shorts)
        self._sent.append(timed := TimedRequest(self._server.target(GREEDY | {"user": "newcomer"}), request))
        await timed.run()
        check_token_counts([request], [timed.trace()])
        return timed.ended_at - timed.sent_at

    async def _until_started(self, count: int) -> None:
        while sum(bool(request.arrivals) for request in self._long) < count:
            self._check_long()
            await asyncio.sleep(_POLL_SECONDS)

    def _check_long(self) -> None:
        for request in self._long:
            if request.ended_at:
                request.trace()  # Raises with the reason, if it failed.

    async def _window(self, seconds: float, with_newcomer: bool) -> dict[str, float]:
        start = time.perf_counter()
        figures = {"behind": await self._short()} if with_newcomer else {}
        await asyncio.sleep(start + seconds - time.perf_counter())
        self._check_long()
        rate = rate_between(_token_times(self._long + self._sent), start, time.perf_counter())
        return figures | {"shared" if with_newcomer else "undisturbed": rate}

    async def run(self, precision: str) -> None:
        record = partial(self._harness.record, PART, precision)
        alone = statistics.median([await self._short() for _ in range(4)][1:])
        seconds = min(max(_WINDOW_RATIO * alone, _WINDOW_SECONDS[0]), _WINDOW_SECONDS[1])
        running = [asyncio.create_task(request.run()) for request in self._long]
        try:
            # Just after a step, so that it waits for the whole of the next, which is full of prompts.
            await self._until_started(SLOTS // 2)
            record(0, {"alone": alone, "behind_prompts": await self._short()})
            await self._until_started(SLOTS)
            # An even number of pairs, in both orders, since steps slow down as the texts grow.
            for number in range(1, 2 * -(-self._harness.run.rounds // 2) + 1):
                first = bool(number % 2)
                figures = await self._window(seconds, first) | await self._window(seconds, not first)
                record(number, figures | {"alone": alone})
        finally:
            for task in running:
                task.cancel()
            await asyncio.wait(running)
