"""The engine over scripted back ends."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollserve_engine.generation.engine import Engine
from rollserve_engine.generation.scheduling.scheduler import SchedulerOutput
from rollserve_engine.protocol.config import EngineConfig
from rollserve_engine.protocol.generate import Failed, Generate, GeneratedToken
from rollserve_engine.protocol.sampling_params import SamplingParams, TokenBias
from tests.support.in_process import run_steps, tokens_of
from tests.support.scripted import ScriptedBackend, expected_text, prompt


class OutOfOrder(ScriptedBackend):
    def submit(self, chunks):
        self.chunks += chunks

    def collect(self):
        self.delay = 0
        return [self.answer(self.chunks.pop(self.chance.randrange(len(self.chunks))))] if self.chunks else []


@given(st.integers(0, 2**32))
def test_every_job_gets_its_own_text_and_one_ending(seed):
    backend = OutOfOrder(EngineConfig("", 4, 1, cache_tokens=64, prefill_tokens=5))
    backend.chance = chance = random.Random(seed)
    engine, events, cancelled = Engine(backend, 4), [], set()
    prompts = [prompt(name=chance.choice("ab") * chance.randint(1, 20)) for _ in range(6)] + [
        prompt(error=3),
        prompt(nan=2),
    ]
    for index, text in enumerate(prompts):
        engine.add(Generate(index, list(text.encode()), SamplingParams(12, seed=index, temperature=index % 2)))
    while engine.jobs:
        engine.run(engine.schedule())
        news = engine.take_events()
        assert not [event for event in news if event.id in cancelled]
        events += news
        if chance.random() < 0.01:
            cancelled.add(victim := chance.randrange(6))
            engine.cancel(victim)

    for index in set(range(8)) - cancelled:
        own = [event for event in events if event.id == index and isinstance(event, GeneratedToken | Failed)]
        assert [isinstance(event, Failed) or bool(event.finish_reason) for event in own] == [False] * (len(own) - 1) + [
            True
        ]
        if index < 6:
            assert "".join(token.text for token in own) == expected_text(
                prompts[index], 12, seed=index, temperature=index % 2
            )
        else:
            assert ("says fail", "NaN")[index - 6] in own[-1].message
    assert engine.take_status().cache_tokens_used == 0


def test_a_job_that_finds_its_own_work_in_the_cache_has_saved_nothing():
    engine, text = Engine(ScriptedBackend(EngineConfig("", 4, 1, cache_tokens=256, prefill_tokens=8)), 4), b"a" * 40

    def cached(request):
        engine.add(request)
        events = run_steps(engine, 2)
        engine.scheduler._preempt(engine.jobs[0].sequence, SchedulerOutput(0, False))
        tokens = [*engine.jobs[0].replayed, *events, *run_steps(engine)]
        return [token.cached_tokens for token in tokens if isinstance(token, GeneratedToken)]

    assert cached(Generate(0, list(text[:20]), SamplingParams(2))) == [0, 0]
    assert cached(Generate(0, list(text), SamplingParams(2))) == [20, 0]
    assert cached(Generate(0, list(text), SamplingParams(4), [98], replay_cached_tokens=20)) == [20, 0, 0, 0]


@pytest.mark.parametrize("on_device", [False, True])
def test_a_fault_in_choosing_a_token_fails_only_its_own_job(on_device):
    backend = ScriptedBackend(EngineConfig("", 4, 1, cache_tokens=256))
    backend.samples_on_device = on_device
    engine = Engine(backend, 4)
    for index, (text, biased) in enumerate([(b"a>", []), (b"a>", [TokenBias(9999, 1.0)]), (b"nan=0>", [])]):
        engine.add(Generate(index, list(text), SamplingParams(5, temperature=1, logit_bias=biased)))
    events = run_steps(engine)
    assert bytes(tokens_of(events, 0)).decode() == expected_text("a>", 5, temperature=1)
    failures = {event.id: event.message for event in events if isinstance(event, Failed)}
    assert (list(failures), "IndexError" in failures[1], "NaN" in failures[2]) == ([1, 2], True, True)
