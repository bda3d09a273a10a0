from hypothesis import given
from hypothesis import strategies as st

from rollserve.models.bounds import Bounds
from rollserve.planning.placement import Device, Group

BOUNDS = st.builds(Bounds, st.none() | st.integers(0, 4), st.none() | st.integers(1, 4)).filter(
    lambda bounds: (bounds.least or 0) <= (bounds.most or 4)
)


@given(st.lists(BOUNDS, max_size=4))
def test_a_reload_with_the_same_settings_keeps_each_bound_that_was_given(requests):
    first = group = Group(Device(), 1, 2)
    together = Bounds()
    for bounds in requests:
        group, together = bounds.applied_to(group), bounds.after(together)
    reloaded = together.applied_to(first)
    assert reloaded.least <= reloaded.most
    assert together.least is None or reloaded.least == group.least
    assert together.most is None or reloaded.most == group.most
