"""The engine with the batched sampler, against the same engine with each request's own."""

import pytest

from rollserve_engine.generation.engine import Engine
from rollserve_engine.protocol.generate import GeneratedToken
from rollserve_engine.protocol.sampling_params import TokenBias
from tests.gpu.loading import load
from tests.support.checkpoints import SERVED, save_tiny
from tests.support.in_process import run_staggered

SAMPLED = {"temperature": 0.9, "top_k": 50, "top_p": 0.9, "min_p": 0.01, "typical_p": 0.9, "seed": 3}
ADJUSTED = {"repetition_penalty": 1.3, "frequency_penalty": 0.5, "logit_bias": [TokenBias(7, 2.0)], "min_tokens": 9}


@pytest.mark.parametrize("parameters", [{}, SAMPLED | ADJUSTED | {"alternatives": 2, "score_prompt": True}])
def test_the_engine_gives_the_same_events_wherever_it_samples(tmp_path, parameters, monkeypatch):
    backend = load(save_tiny(tmp_path, *SERVED["llama"]), prefill_tokens=7, cache_tokens=64)
    prompts, runs = [list(range(5, 5 + length)) for length in (20, 1, 9)], []
    for backend.samples_on_device in (False, True):
        events = run_staggered(Engine(backend, 4), prompts, 16, **parameters)
        runs.append([event for event in events if isinstance(event, GeneratedToken)])
        monkeypatch.setattr("rollserve_engine.generation.sampler.Sampler.choose", None)
    for alone, together in zip(*runs, strict=True):
        assert (together.id, together.token_id, together.text) == (alone.id, alone.token_id, alone.text)
        assert together.logprob == pytest.approx(alone.logprob, abs=1e-4)
        if parameters:
            ours, theirs = ([(r.token_id, r.text) for r in token.scored.alternatives] for token in (together, alone))
            assert ours == theirs
