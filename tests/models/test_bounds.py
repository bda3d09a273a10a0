from hypothesis import given
from hypothesis import strategies as st

from rollserve.models.bounds import Bounds
from rollserve.planning.placement import Device, WorkerGroup

BOUNDS = st.builds(Bounds, st.none() | st.integers(0, 4), st.none() | st.integers(1, 4)).filter(
    lambda bounds: (bounds.min_workers or 0) <= (bounds.max_workers or 4)
)


@given(st.lists(BOUNDS, max_size=4))
def test_a_reload_with_the_same_settings_keeps_each_bound_that_was_given(requests):
    first = group = WorkerGroup(Device(), 1, 2)
    together = Bounds()
    for bounds in requests:
        group, together = bounds.applied_to(group), bounds.after(together)
    reloaded = together.applied_to(first)
    assert reloaded.min_workers <= reloaded.max_workers
    assert together.min_workers is None or reloaded.min_workers == group.min_workers
    assert together.max_workers is None or reloaded.max_workers == group.max_workers
