"""Sliding windows and recurrent state under the scheduler, with no model."""

import random

from hypothesis import given
from hypothesis import strategies as st

from rollserve_engine.generation.scheduling.block_pool import BlockPool
from rollserve_engine.generation.scheduling.recurrent_state import INTERVAL, RecurrentStateManager
from rollserve_engine.generation.scheduling.sliding_window import SlidingWindowManager, most_window_blocks
from rollserve_engine.generation.sequence import EMPTY_STATE
from tests.generation.test_scheduler import BLOCK, Simulation


class Windows(Simulation):
    def __init__(self, window, spare, budget=16, **options):
        self.most = most_window_blocks(window, budget, BLOCK)
        self.window, self.pool, self.slots = window, BlockPool(self.most + spare, 2), {}
        super().__init__(
            budget=budget, other_caches=[SlidingWindowManager(self.pool, BLOCK, window, budget)], **options
        )

    def compute(self, chunk, sequence):
        assert len(chunk.window_blocks) <= self.most
        for position in range(max(0, chunk.start - self.window + 1), chunk.start + len(chunk.tokens)):
            assert position // BLOCK >= chunk.dropped_blocks
            block, context = (
                chunk.window_blocks[position // BLOCK - chunk.dropped_blocks],
                sequence.tokens[: position + 1],
            )
            if position >= chunk.start:
                assert self.pool.ref_counts[block] == 1, "wrote to a shared block"
                self.slots[block, position % BLOCK] = context
            assert self.slots[block, position % BLOCK] == context


class States(Simulation):
    def __init__(self, slots, share=True, **options):
        self.pool, self.slots = BlockPool(slots, 4), {EMPTY_STATE: []}
        super().__init__(share=share, other_caches=[RecurrentStateManager(self.pool, BLOCK, share)], **options)

    def compute(self, chunk, sequence):
        position = chunk.start
        for length, source, target in chunk.state_updates:
            assert self.slots[source] == sequence.tokens[:position]
            assert self.pool.ref_counts[target] == 1, "wrote to a shared slot"
            position += length
            self.slots[target] = sequence.tokens[:position]
        assert position == chunk.start + len(chunk.tokens)


def serve(simulation, prompt, new_tokens=1):
    """Its tokens at the end, and how many of the prompt's were computed."""
    before, sequence = simulation.computed, simulation.live[simulation.add(prompt, new_tokens)]
    simulation.finish()
    return sequence.tokens, simulation.computed - before - (new_tokens - 1)


def storm(simulation, seed):
    chance, length = random.Random(seed), simulation.scheduler.pool.size * BLOCK
    stems = [chance.choices([0, 1], k=length) for _ in range(2)]
    simulation.scheduler.heavy_rows = chance.choice([None, 2])
    clients = chance.choice([[(0, 0)], [(0, 0)] * 8 + [(1, 0), (2, -1)]])
    for _ in range(120):
        if chance.random() < 0.3:
            prompt = chance.choice(stems)[: chance.randint(1, length - 1)]
            added = simulation.add(prompt, chance.randint(1, length - len(prompt)), *chance.choice(clients))
            stems.append(simulation.live[added].tokens)
        simulation.step_at_random(chance)
    simulation.finish()
    assert sorted(simulation.pool.allocate() for _ in range(simulation.pool.size)) == list(range(simulation.pool.size))


@given(st.integers(0, 2**32), st.integers(2, 20), st.integers(1, 14), st.integers(0, 12), st.integers(1, 12))
def test_every_window_is_whole_however_few_its_blocks(seed, blocks, window, spare, budget):
    storm(Windows(window, spare, budget, blocks=blocks, max_running=4), seed)


@given(st.integers(0, 2**32), st.integers(2, 20), st.integers(1, 12), st.integers(1, 20), st.booleans())
def test_every_chunk_starts_from_its_own_state_however_few_the_slots(seed, blocks, slots, budget, share):
    storm(States(slots, share, blocks=blocks, budget=budget, max_running=4), seed)


def test_a_conversation_far_longer_than_the_windows_blocks_reuses_its_prefix():
    simulation = Windows(window=8, spare=0, blocks=256)
    tokens, _ = serve(simulation, range(400), 21)
    assert serve(simulation, [*tokens, 7, 8])[1] == 3


def test_the_next_turn_starts_from_the_end_of_the_answer_or_of_the_question():
    simulation, prompt = States(8, blocks=256), list(range(10, 212))
    tokens, computed = serve(simulation, prompt, 40)
    assert computed == 202
    assert serve(simulation, [*tokens, 7, 8])[1] == 244 - 240
    assert serve(simulation, [*prompt[:-3], 7, 8])[1] == 201 - 192  # The template dropped the answer's reasoning.
    assert serve(simulation, [*prompt[:150], 7])[1] == 151 - INTERVAL * BLOCK


def test_a_shared_system_prompt_is_computed_twice_and_no_more():
    simulation = States(32, blocks=256, budget=1000)
    for tail in range(8):
        simulation.add([7] * 40 + [10 + tail] * 20, 1)
    simulation.finish()
    assert simulation.computed == 2 * 40 + 8 * 20


def test_a_long_answer_keeps_one_checkpoint_and_evicts_no_other():
    simulation = States(8, blocks=256)
    tokens, _ = serve(simulation, range(10, 42))
    serve(simulation, [5], 100)
    assert serve(simulation, [*tokens, 7])[1] == 34 - 24
