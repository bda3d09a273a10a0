"""The scheduler and the block pool, with no model: a dictionary stands in for the cache."""

import random
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollserve_engine.generation.scheduling.block_pool import BlockPool
from rollserve_engine.generation.scheduling.scheduler import Scheduler
from rollserve_engine.generation.sequence import Sequence

BLOCK = 4


class Simulation:
    """Checks every invariant at every move. Each cache slot holds the whole context that produced it."""

    def __init__(self, blocks=64, max_running=8, budget=16, share=True, other_caches=(), heavy_rows=None):
        self.scheduler = Scheduler(
            blocks,
            BLOCK,
            max_running,
            budget,
            share,
            idle_blocks=blocks // 2,
            other_caches=other_caches,
            heavy_rows=heavy_rows,
        )
        self.live, self.targets, self.flying, self.cache = {}, {}, {}, {}
        self.finished, self.computed, self.preemptions = [], 0, 0

    def add(self, prompt, new_tokens, client=0, priority=0):
        sequence = Sequence(len(self.targets), list(prompt), client=client, priority=priority)
        self.live[sequence.id], self.targets[sequence.id] = sequence, len(prompt) + new_tokens
        self.scheduler.add(sequence)
        return sequence.id

    def schedule(self):
        plan = self.scheduler.schedule()
        assert sum(len(chunk.tokens) for chunk in plan.chunks if len(chunk.tokens) > 1) <= self.scheduler.prefill_tokens
        assert not self.flying.keys() & {*plan.preempted, *(chunk.id for chunk in plan.chunks)}
        self.flying |= {chunk.id: chunk for chunk in plan.chunks}
        self.preemptions += len(plan.preempted)
        self.check()
        return plan

    def land(self, id):
        chunk, sequence = self.flying.pop(id), self.live[id]
        for position in range(chunk.start + len(chunk.tokens)):
            block, context = chunk.blocks[position // BLOCK], tuple(sequence.tokens[: position + 1])
            if position >= chunk.start:
                assert self.scheduler.pool.ref_counts[block] == 1, "wrote to a shared block"
                self.cache[block, position % BLOCK] = context
            assert self.cache[block, position % BLOCK] == context
        self.compute(chunk, sequence)
        self.computed += len(chunk.tokens)
        self.scheduler.complete(sequence)
        assert chunk.logit_count == (sequence.pending == 0)
        if chunk.logit_count:
            sequence.tokens.append(sum(sequence.tokens) % 2)
            if len(sequence.tokens) == self.targets[id]:
                self.finished.append(id)
                self.drop(id)

    def compute(self, chunk, sequence):
        """For the other caches."""

    def drop(self, id):
        self.scheduler.remove(self.live.pop(id))
        self.check()

    def step(self):
        plan = self.schedule()
        for id in list(self.flying):
            self.land(id)
        return plan

    def step_at_random(self, chance):
        self.schedule()
        for id in chance.sample(list(self.flying), chance.randint(0, len(self.flying))):
            self.land(id)
        if (grounded := sorted(self.live.keys() - self.flying)) and chance.random() < 0.1:
            self.drop(chance.choice(grounded))

    def finish(self):
        while self.live:
            assert self.step().chunks or not self.live or self.schedule().chunks, "nothing can run"
        assert not any(cache.pool.ref_counts for cache in self.scheduler.caches)

    def check(self):
        scheduler = self.scheduler
        assert scheduler.pool.ref_counts == Counter(
            block for sequence in self.live.values() for block in sequence.blocks
        )
        assert all(0 <= block < scheduler.pool.size for block in scheduler.pool.ref_counts)
        assert len(scheduler.running) <= scheduler.max_running
        assert sorted(sequence.id for sequence in scheduler.running + scheduler.waiting) == sorted(self.live)


@given(st.integers(0, 2**32), st.integers(2, 14), st.integers(1, 6), st.integers(1, 12), st.booleans())
def test_no_block_is_leaked_or_owned_twice_in_any_order_of_completion(seed, blocks, max_running, budget, share):
    chance = random.Random(seed)
    simulation = Simulation(blocks, max_running, budget, share, heavy_rows=chance.choice([None, 1, 3]))
    clients = chance.choice([[(0, 0)], [(0, 0)] * 8 + [(1, 0), (2, -1), (0, 1)]])
    stems = [chance.choices([0, 1], k=blocks * BLOCK) for _ in range(2)]
    for _ in range(120):
        if chance.random() < 0.3:
            length = chance.randint(1, blocks * BLOCK - 1)
            simulation.add(
                chance.choice(stems)[:length], chance.randint(1, blocks * BLOCK - length), *chance.choice(clients)
            )
        simulation.step_at_random(chance)
    simulation.finish()
    pool = simulation.scheduler.pool
    assert sorted(pool.allocate() for _ in range(blocks)) == list(range(blocks))


@given(st.integers(0, 2**32), st.integers(0, 6))
def test_a_request_that_needs_the_whole_cache_is_not_starved_by_endless_small_ones(seed, ahead):
    chance, simulation = random.Random(seed), Simulation(blocks=8, max_running=4, budget=5)
    for _ in range(ahead):
        simulation.add(chance.choices([0, 1], k=3), 9)
    large = simulation.add([2] * 10, 22)
    for _ in range(400):
        if len(simulation.scheduler.waiting) < 3:
            simulation.add(chance.choices([0, 1], k=3), 9)
        simulation.schedule()
        for id in [id for id in simulation.flying if chance.random() < 0.6]:
            simulation.land(id)
    assert large in simulation.finished


@given(st.integers(0, 2**32), st.sampled_from([None, 1, 4]), st.integers(1, 12))
def test_neither_a_heavy_client_nor_a_light_one_is_starved_by_the_other_s_endless_requests(seed, rows, budget):
    chance, simulation = random.Random(seed), Simulation(blocks=8, max_running=6, budget=budget, heavy_rows=rows)
    first = [simulation.add(chance.choices([0, 1], k=10), 22) for _ in range(5)]
    first.append(simulation.add([2] * 20, 12, client=1))
    for step in range(3000):
        held = Counter(sequence.client == 0 for sequence in simulation.live.values())
        if held[True] < 8:
            simulation.add(chance.choices([0, 1], k=3), 5)
        if held[False] < 2:
            simulation.add(chance.choices([0, 1], k=7), 3, client=2 + step)
        simulation.schedule()
        for id in [id for id in simulation.flying if chance.random() < 0.7]:
            simulation.land(id)
        if not simulation.live.keys() & first:
            break
    assert set(first) <= set(simulation.finished)


def test_beside_a_light_client_a_heavy_one_gets_a_few_rows_in_turns_and_alone_gets_all():
    simulation = Simulation(blocks=400, max_running=32, budget=64, heavy_rows=4)
    heavy = [simulation.add([index], 30) for index in range(12)]
    assert len(simulation.step().chunks) == 12
    light = simulation.add([50] * 9, 6, client=1)
    steps = [simulation.step() for _ in range(6)]
    assert simulation.finished == [light]
    assert Counter(chunk.id for step in steps for chunk in step.chunks) == dict.fromkeys(heavy, 2) | {light: 6}
    assert all(len(step.chunks) == 5 and len(step.deferred) == 8 for step in steps)
    assert len(simulation.step().chunks) == 12


def test_a_light_client_s_prompt_is_read_before_a_heavy_one_s_which_goes_on_in_small_chunks():
    simulation = Simulation(blocks=400, max_running=32, budget=32, heavy_rows=4)
    for index in range(8):
        simulation.add([index] * 100, 1)
    simulation.step()
    light = simulation.add([50] * 28, 2, client=1)
    assert {chunk.id: len(chunk.tokens) for chunk in simulation.step().chunks} == {0: 4, light: 28}


@pytest.mark.parametrize("newcomer", [{"client": 1}, {"priority": -1}])
def test_a_newcomer_gets_its_blocks_from_the_youngest_of_a_worse_standing(newcomer):
    simulation = Simulation(blocks=8, budget=64, share=False)
    running = [simulation.add([index] * 5, 3) for index in range(4)]
    simulation.step()
    short = simulation.add([9] * 5, 1, **newcomer)
    assert (simulation.step().preempted, simulation.finished) == (running[-1:], [short])
    simulation.finish()


def test_a_long_prompt_is_chunked_and_running_streams_keep_their_pace():
    simulation = Simulation(budget=10)
    running = simulation.add([1], 20)
    simulation.step()
    joining = simulation.add([2] * 25, 2)
    steps = [{chunk.id: len(chunk.tokens) for chunk in simulation.step().chunks} for _ in range(5)]
    assert [step[running] for step in steps] == [1] * 5
    assert [step.get(joining) for step in steps] == [10, 10, 5, 1, None]


def test_requests_that_arrive_together_compute_their_common_prefix_once():
    simulation = Simulation(budget=1000)
    for tail in range(8):
        simulation.add([7] * 40 + [10 + tail], 1)
    simulation.finish()
    assert simulation.computed == 40 + 8


def test_the_youngest_is_preempted_and_everyone_finishes():
    simulation = Simulation(blocks=4, share=False)
    older, younger = simulation.add([1] * 4, 12), simulation.add([2] * 4, 12)
    preempted = [id for _ in range(6) for id in simulation.step().preempted]
    simulation.finish()
    assert (preempted, simulation.finished) == ([younger], [older, younger])


def test_blank_blocks_are_reused_before_new_memory_is_touched_and_cached_ones_go_last():
    pool = BlockPool(3)
    cached, blank = pool.allocate(), pool.allocate()
    pool.cache(cached, b"prefix")
    pool.release([cached, blank])
    assert [pool.allocate(), pool.allocate()] == [blank, 2]
    assert pool.cached_prefix([b"prefix"]) == 1
    assert pool.allocate() == cached
    assert pool.cached_prefix([b"prefix"]) == 0


def test_a_long_prompt_is_read_gently_only_beside_a_stream():
    def chunk_lengths(with_stream, prompt_length):
        simulation = Simulation(budget=16)
        simulation.scheduler.long_prefill_chunk = 5
        if with_stream:
            stream = simulation.add([0], 9)
            simulation.schedule()
            simulation.land(stream)
        simulation.add(range(1, prompt_length + 1), 1)
        return [len(chunk.tokens) for chunk in simulation.schedule().chunks]

    assert (chunk_lengths(False, 40), chunk_lengths(True, 40), chunk_lengths(True, 16)) == ([16], [1, 5], [1, 16])


def test_memory_goes_to_finished_prompts_only_once_they_come_back():
    pool, blocks_used = BlockPool(100, max_idle=2), set()

    def serve(prompt):
        hashes = [bytes([prompt, index]) for index in range(4)]
        found = pool.take(hashes[: pool.cached_prefix(hashes)])
        blocks = found + [pool.allocate() for _ in hashes[len(found) :]]
        for block, content_hash in zip(blocks, hashes, strict=True):
            pool.cache(block, content_hash)
        pool.release(blocks)
        blocks_used.update(blocks)
        return len(found)

    assert [serve(prompt) for prompt in range(10, 30)] == [0] * 20
    assert len(blocks_used) == 4 + 2
    rounds = [[serve(prompt) for prompt in range(5)] for _ in range(3)]
    assert rounds[2] == [4] * 5
    assert len(blocks_used) <= 6 * 4
