"""A long prompt makes no short request wait, and is not starved by them."""

from hypothesis import given
from hypothesis import strategies as st

from tests.generation.test_scheduler import Simulation


def reading_a_long_prompt(**options):
    simulation = Simulation(blocks=400, max_running=8, budget=16, **options)
    simulation.scheduler.long_prefill_chunk = 3
    long = simulation.add([1] * 200, 1)
    assert lengths(simulation.step()) == {long: 16}
    return simulation, long


def lengths(output):
    return {chunk.id: len(chunk.tokens) for chunk in output.chunks}


def test_a_short_request_is_interleaved_and_the_long_prompt_then_goes_on_in_full_steps():
    simulation, long = reading_a_long_prompt()
    short = simulation.add([2] * 10, 2)
    assert [lengths(simulation.step()) for _ in range(3)] == [{short: 10, long: 3}, {short: 1, long: 3}, {long: 16}]


def test_it_also_passes_a_second_long_prompt_that_waits():
    simulation, long = reading_a_long_prompt()
    second, short = simulation.add([3] * 200, 1), simulation.add([2] * 30, 1)
    simulation.finish()
    assert simulation.finished == [short, long, second]


def test_a_prompt_is_short_if_the_prefix_cache_has_most_of_it():
    simulation = Simulation(blocks=400, max_running=8, budget=16)
    simulation.add([5] * 200, 1)
    simulation.finish()
    simulation.add([1] * 200, 1)
    simulation.step()
    next_turn = simulation.add([5] * 200 + [6] * 4, 1)
    simulation.step()
    assert simulation.finished[-1] == next_turn


@given(st.integers(1, 45))
def test_endless_short_requests_starve_neither_the_running_long_prompt_nor_a_waiting_one(length):
    simulation, long = reading_a_long_prompt(share=False)
    second = simulation.add([3] * 100, 1)
    for _ in range(150):
        if len(simulation.scheduler.waiting) < 4:
            simulation.add([2] * length, 2)
        step = lengths(simulation.step())
        assert long in step or long in simulation.finished
    assert {long, second} <= set(simulation.finished)


def test_a_running_prompt_that_gets_no_chunk_is_reported_so_that_it_does_not_time_out():
    simulation, long = reading_a_long_prompt()
    simulation.add([2] * 2, 2)
    second = simulation.add([3] * 200, 1)
    outputs = [simulation.step() for _ in range(3)]
    assert second in outputs[0].admitted
    assert (lengths(outputs[2]), outputs[2].deferred) == ({long: 16}, [second])
