"""Throughput and latency from invented traces."""

from dataclasses import astuple

import pytest

from rollserve.client.stats import Trace, percentile, summarize


def test_throughput_includes_prefill_and_gaps_stay_within_a_request():
    speed = summarize([Trace(10.0, [11.0, 11.5, 12.0], 8, 3), Trace(10.0, [13.0, 14.0], 8, 2)])
    assert speed.tokens_per_second == 5 / 4
    assert astuple(speed.first_token) == pytest.approx((2.0, 2.8, 2.98, 3.0))
    assert astuple(speed.gap) == pytest.approx((0.5, 0.9, 0.99, 1.0))
    assert (speed.request.p50, speed.request.max) == (3, 4)


def test_the_time_for_a_token_does_not_depend_on_the_chunks():
    speed = summarize([Trace(0.0, [1.0, 3.0], 8, 5)])
    assert (speed.gap.p50, speed.per_token.p50) == (2, 0.5)


def test_an_answer_in_one_chunk_has_no_time_between_tokens():
    speed = summarize([Trace(0.0, [1.0], 8, 9)])
    assert (speed.gap, speed.per_token) == (None, None)


@pytest.mark.parametrize(("percent", "expected"), [(0, 1), (50, 2.5), (100, 4)])
def test_percentiles_interpolate(percent, expected):
    assert percentile([1, 2, 3, 4], percent) == expected
