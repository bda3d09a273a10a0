"""Speculation changes how many steps a text takes, and nothing else."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rollserve_engine.generation.backend import ROW_COST, Drafter
from rollserve_engine.generation.engine import Engine
from rollserve_engine.generation.sequence import Sequence
from rollserve_engine.generation.speculation.speculator import AcceptanceRate, PromptLookup
from rollserve_engine.protocol.generate import Generate, GeneratedToken
from rollserve_engine.protocol.sampling_params import SamplingParams
from tests.support.checkpoints import SERVED, save_tiny
from tests.support.in_process import load, run_staggered, run_steps
from tests.support.server import TIMEOUT, text_of, write_properties

SAMPLED = {"temperature": 0.7, "top_p": 0.9, "repetition_penalty": 1.1, "frequency_penalty": 0.1, "seed": 2}
IN_KERNEL = SAMPLED | {"frequency_penalty": 0.0}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("tiny"), *SERVED["llama"])


@pytest.fixture(scope="module")
def backend(tiny):
    return load(tiny, cache_tokens=128, prefill_tokens=24, threads=1)


class Oracle(Drafter):
    """Knows each text beforehand, and spoils some of its draft tokens."""

    first_estimate = 0.95

    def __init__(self, texts, chance):
        self.texts, self.chance = texts, chance

    def propose(self, sequence, sampler, count):
        ahead = (self.texts[sequence.id] + [1] * count)[len(sequence.tokens) :][:count]
        return [token if self.chance.random() < 0.8 else 3 for token in ahead]

    def release(self, sequence_id):
        pass


def generate(backend, drafters, prompts, length, **parameters):
    backend.drafters = drafters
    engine = Engine(backend, 4)
    events = run_staggered(engine, prompts, length, **parameters)
    assert not engine.scheduler.pool.ref_counts
    tokens = [[e for e in events if isinstance(e, GeneratedToken) and e.id == index] for index in range(len(prompts))]
    return tokens, engine.take_status()


@settings(max_examples=25)
@given(
    st.integers(0, 999),
    st.integers(1, 4),
    st.sampled_from([{}, SAMPLED, IN_KERNEL, {"alternatives": 2, "stop": ["e "]}]),
)
def test_any_drafts_leave_every_event_as_it_was_under_preemption_and_shared_prefixes(backend, seed, count, parameters):
    chance = random.Random(seed)
    start = [chance.randrange(4, 200) for _ in range(20)]
    prompts = [[*start[: chance.randint(1, 20)], chance.randrange(4, 200)] for _ in range(count)]
    plain, _ = generate(backend, (), prompts, 40, **parameters)
    texts = [prompt + [token.token_id for token in tokens] for prompt, tokens in zip(prompts, plain, strict=True)]
    speculated, status = generate(backend, [Oracle(texts, chance)], prompts, 40, **parameters)
    assert speculated == plain
    assert status.accepted_draft_tokens or "stop" in parameters


def test_a_cancelled_draft_gives_its_blocks_back(backend):
    backend.drafters = [PromptLookup()]
    engine = Engine(backend, 4)
    engine.add(Generate(1, [5, 6, 7] * 5, SamplingParams(50, ignore_eos=True)))
    run_steps(engine, 1)
    engine.jobs[1].sequence.tokens[-1] = 5
    chunks = engine.schedule()
    engine.cancel(1)
    engine.run(chunks)
    assert (engine.jobs, engine.scheduler.pool.ref_counts, engine.take_events()) == ({}, {}, [])


@pytest.mark.parametrize(
    ("tokens", "draft"),
    [
        ([1, 2, 3, 4, 5, 9, 1, 2, 3], [4, 5, 9, 1]),
        ([7, 1, 2, 1, 2, 1], [2, 1, 2, 1]),
        ([0, 0, 0, 1, 2, 3, 8, 9, 1, 2, 3, 5, 0, 0, 0, 1, 2, 3], [8, 9, 1, 2]),
        ([1, 2, 3], []),
        ([256, 512, 768, 0, 7, 1, 2, 3], []),  # The same bytes, out of step with the tokens.
    ],
)
def test_lookup(tokens, draft):
    assert PromptLookup().propose(Sequence(1, tokens), None, 4) == draft


def test_drafts_grow_with_success_and_stop_after_misses_or_in_a_large_batch():
    assert (
        AcceptanceRate(PromptLookup(), 20, 20).best_length(7, 1, ROW_COST)
        == 7
        > AcceptanceRate(PromptLookup()).best_length(7, 1, ROW_COST)
        > 0
    )
    assert (
        AcceptanceRate(PromptLookup(), 0, 4).best_length(7, 1, ROW_COST)
        == AcceptanceRate(PromptLookup(), 20, 20).best_length(7, 16, 16 * ROW_COST)
        == 0
    )


def test_a_draft_model_samples_with_the_requests_own_noise(tiny):
    backend = load(tiny, draft_path=str(tiny), prefill_tokens=24, threads=1)
    drafter, prompts = backend.drafters[1], [list(range(4, 60))]
    drafter.cost = 0.1  # It is the model itself, so every draft token must be accepted.
    for parameters in ({}, SAMPLED):
        speculated, status = generate(backend, [drafter], prompts, 60, ignore_eos=True, **parameters)
        assert status.draft_tokens == status.accepted_draft_tokens > 30
        assert speculated == generate(backend, (), prompts, 60, ignore_eos=True, **parameters)[0]


def test_a_model_drafts_for_itself_in_4_bits(tiny):
    backend, prompts = load(tiny, draft_int4=True, threads=1), [list(range(4, 60))]
    drafter = backend.drafters[1]
    assert "(int4)" in drafter.backend.description
    assert "(int4)" not in backend.description
    assert drafter.cost < 0.3
    speculated, status = generate(backend, [drafter], prompts, 60, ignore_eos=True)
    assert status.accepted_draft_tokens > 0
    assert speculated == generate(backend, (), prompts, 60, ignore_eos=True)[0]


@pytest.mark.slow
def test_a_served_model_with_a_draft_and_int8(start, tmp_path):
    shape = SERVED["llama"][1]
    save_tiny(tmp_path / "main", "llama", shape | {"num_hidden_layers": 12})
    save_tiny(tmp_path / "draft", "llama", shape | {"num_hidden_layers": 1})
    common = {"option.model_id": tmp_path / "main", "option.quantize": "int8"}
    write_properties(
        tmp_path / "models/m/serving.properties", common | {"option.speculative_draft_model": tmp_path / "draft"}
    )
    write_properties(tmp_path / "models/plain/serving.properties", common | {"option.speculative_length": 0})
    server = start().ready()
    texts = [
        text_of(server.stream("a b", 60, f"/predictions/{name}", ignore_eos=True).read().records)
        for name in ("m", "plain")
    ]
    assert (texts[0], server.log.count("int8 weights")) == (texts[1], 3)
    assert server.metric("draft_tokens_total", model="m") > server.metric("draft_tokens_total", model="plain") == 0


def test_a_draft_model_that_is_not_there_is_named(start, tmp_path, tiny):
    write_properties(
        tmp_path / "models/m/serving.properties",
        {"option.model_id": tiny, "option.speculative_draft_model": "/no/where"},
    )
    server = start()
    assert server.process.wait(TIMEOUT) == 1
    assert "option.speculative_draft_model: " in server.log
