"""The batcher over a back end that answers one chunk at a time, out of order."""

import random

from hypothesis import given
from hypothesis import strategies as st

from rollserve_engine.generation.engine import Engine
from rollserve_engine.protocol.config import EngineConfig
from rollserve_engine.protocol.generate import Failed, Generate, GeneratedToken
from rollserve_engine.protocol.sampling_params import SamplingParams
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
