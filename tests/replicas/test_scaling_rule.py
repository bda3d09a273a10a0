"""Scaling and back-off, which are pure functions."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollserve.planning.placement import Device, WorkerGroup
from rollserve.replicas.scaling import Backoff, WorkerLoad, plan_changes

CPU, GPU0, GPU1 = Device(), Device((0,)), Device((1,))


def member(id, device=CPU, loading=False, in_flight=0, idle=0):
    return WorkerLoad(id, device, loading, in_flight, idle)


@pytest.mark.parametrize(
    ("bounds", "members", "waiting", "start", "retire"),
    [
        ((2, 4), [], 0, 2, []),
        ((0, 4), [], 0, 0, []),
        ((0, 4), [], 1, 1, []),
        ((1, 4), [member(1, in_flight=8)], 9, 2, []),
        ((1, 4), [member(1, in_flight=8), member(2, loading=True)], 8, 0, []),
        ((1, 2), [member(1, in_flight=8)], 100, 1, []),
        ((1, 4), [member(1, idle=99), member(2, idle=99), member(3, idle=99)], 0, 0, [3, 2]),
        ((0, 4), [member(1, in_flight=1, idle=99), member(2, idle=5)], 0, 0, []),
        ((1, 4), [member(1, idle=99), member(2, loading=True)], 0, 0, []),
        ((1, 1), [member(1, in_flight=2), member(2, in_flight=5), member(3, loading=True)], 0, 0, [3, 1]),
    ],
)
def test_the_scaling_rule(bounds, members, waiting, start, retire):
    assert plan_changes([WorkerGroup(CPU, *bounds)], members, waiting, 8, 60) == ([CPU] * start, retire)


def test_growth_goes_where_there_is_most_headroom():
    assert plan_changes([WorkerGroup(GPU0, 0, 1), WorkerGroup(GPU1, 0, 3)], [], 1, 8, 60).start == [GPU1]


@given(
    st.integers(0, 3),
    st.integers(1, 3),
    st.lists(st.tuples(st.booleans(), st.integers(0, 2), st.sampled_from([0, 99]))),
    st.integers(0, 50),
)
def test_the_changes_always_end_within_the_bounds(min_workers, extra, states, waiting):
    members = [WorkerLoad(id, CPU, *state) for id, state in enumerate(states)]
    changes = plan_changes([WorkerGroup(CPU, min_workers, min_workers + extra)], members, waiting, 4, 60)
    assert (
        max(min_workers, bool(waiting))
        <= len(members) + len(changes.start) - len(set(changes.retire))
        <= min_workers + extra
    )


def test_back_off_doubles_and_a_healthy_period_forgives():
    failures, delays = Backoff(forgiven_after=60), []
    for _ in range(9):
        failures.recovered(0)
        failures.record(59)
        delays.append(failures.no_start_before - 59)
    assert delays == [0, 0.25, 0.5, 1, 2, 4, 8, 15, 15]
    failures.recovered(100)
    failures.record(160)
    assert (failures.count, failures.no_start_before) == (1, 160)
