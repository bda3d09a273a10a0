"""Throughput and latency from invented traces."""

import math

import pytest

from benchmarks.stats import Speed, median_speed, percentile, summarize
from benchmarks.traffic import Trace


def test_throughput_includes_prefill_and_gaps_stay_within_a_request() -> None:
    speed = summarize([Trace(10.0, [11.0, 11.5, 12.0], 8, 3), Trace(10.0, [13.0, 14.0], 8, 2)])
    assert speed.tokens_per_second == 5 / 4
    assert (speed.first_token_median, speed.first_token_p95) == pytest.approx((2.0, 2.9))
    assert (speed.gap_median, speed.gap_p99) == pytest.approx((0.5, 0.99))


def test_one_token_answers_have_no_gaps() -> None:
    assert math.isnan(summarize([Trace(0.0, [1.0], 8, 1)]).gap_median)


@pytest.mark.parametrize(("percent", "expected"), [(0, 1), (50, 2.5), (100, 4)])
def test_percentiles_interpolate(percent: float, expected: float) -> None:
    assert percentile([4, 1, 3, 2], percent) == expected


def test_each_figure_has_its_own_median() -> None:
    speeds = [Speed(1, 9, 1, 1, 5), Speed(2, 1, 1, 2, 6), Speed(90, 2, 1, 3, 4)]
    assert median_speed(speeds) == Speed(2, 2, 1, 2, 5)
