"""Constraints inside the batch, on tiny random models with real tokenizers."""

import json
import re
import threading
from dataclasses import replace
from queue import SimpleQueue

import pytest
import transformers

from rollserve_engine.generation import guide
from rollserve_engine.generation.backend import Drafter
from rollserve_engine.generation.engine import Engine
from rollserve_engine.generation.guide import GrammarError, Guide
from rollserve_engine.generation.tokenizer import Tokenizer
from rollserve_engine.grammars.compiler import GrammarCompiler
from rollserve_engine.protocol.generate import (
    Cancel,
    Failed,
    Generate,
    GeneratedToken,
    Preempted,
)
from rollserve_engine.protocol.sampling_params import Constraint, SamplingParams, TokenBias
from rollserve_engine.worker.pending_jobs import GuidedJobs
from tests.support import checkpoints
from tests.support.in_process import load, run_steps
from tests.support.schemas import SCHEMAS, validate

FILTERS = [{}, {"top_k": 40, "top_p": 0.9}, {"typical_p": 0.8}, {"repetition_penalty": 1.3, "min_p": 0.02}]


class Harness:
    def __init__(self, path, **options):
        self.backend = load(path, threads=1, **options)
        self.compiler = GrammarCompiler(self.backend)

    def request(self, id, constraint, length=64, **parameters):
        prompt = self.backend.tokenizer.encode(f"The dog counts {id % 7}")
        return Generate(id, prompt, SamplingParams(length, seed=id, constraint=constraint, **parameters))

    def batch(self, requests, size=16):
        engine = Engine(self.backend, size)
        for request in requests:
            engine.add(request, self.compiler.guide(request) if request.parameters.constraint else None)
        return engine

    def run(self, requests, size=16):
        return run_steps(self.batch(requests, size))

    def say(self, constraint, **parameters):
        return outcomes(self.run([self.request(0, constraint, **parameters)]))[0]


def outcomes(events):
    """Each job's text, and why it ended."""
    found = {}
    for event in events:
        if isinstance(event, GeneratedToken):
            found[event.id] = (found.get(event.id, [""])[0] + event.text, event.finish_reason)
    return found


def schema(document):
    return Constraint("schema", schema=json.dumps(document))


def regex(pattern):
    return Constraint("regex", regex=pattern)


def mixed(harness, count):
    """Greedy and sampled jobs, with a free one among every five."""
    return [
        harness.request(
            id, schema(SCHEMAS[id % len(SCHEMAS)]) if id % 5 else None, 40, temperature=id % 3, **FILTERS[id % 4]
        )
        for id in range(count)
    ]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """Its vocabulary is larger than its tokenizer's."""
    return checkpoints.save_tiny(tmp_path_factory.mktemp("tiny"), *checkpoints.SERVED["llama"])


@pytest.fixture(scope="module")
def harness(tiny):
    return Harness(tiny, max_batch_size=16, cache_tokens=2048, speculative_length=0)


def test_two_hundred_sampled_texts_validate(harness):
    requests = [
        harness.request(id, schema(SCHEMAS[id % len(SCHEMAS)]), 90, temperature=1.5, **FILTERS[id // 60])
        for id in range(240)
    ]
    whole = {id: text for id, (text, reason) in outcomes(harness.run(requests)).items() if reason == "eos_token"}
    for id, text in whole.items():
        validate(text, SCHEMAS[id % len(SCHEMAS)])
    assert len(whole) >= 200
    assert len(set(whole.values())) > 120


def test_all_three_samplers_agree_and_a_free_neighbour_is_untouched(harness, monkeypatch):
    requests = mixed(harness, 20)
    native = outcomes(harness.run(requests))
    assert outcomes(harness.run(requests[::5])).items() <= native.items()
    assert harness.backend.draw_tokens
    monkeypatch.setattr(harness.backend, "draw_tokens", None)
    assert outcomes(harness.run(requests)) == native
    monkeypatch.setattr(harness.backend, "samples_on_device", True)
    assert outcomes(harness.run(requests)) == native


class FlawedDrafter(Drafter):
    """Every fourth draft token is wrong, and most often forbidden."""

    first_estimate = 0.95

    def __init__(self, texts):
        self.texts = texts

    def propose(self, sequence, sampler, count):
        ahead = list(enumerate(self.texts[sequence.id]))[len(sequence.tokens) :][:count]
        return [token if place % 4 else 7 for place, token in ahead]

    def release(self, sequence_id):
        pass


@pytest.mark.parametrize("slow_mask", [guide.SLOW_MASK, -1], ids=["quick masks", "slow masks"])
def test_speculation_and_preemption_change_nothing(harness, tiny, monkeypatch, slow_mask):
    requests = mixed(harness, 10)
    plain = harness.run(requests)
    texts = {
        r.id: r.prompt_ids + [e.token_id for e in plain if isinstance(e, GeneratedToken) and e.id == r.id]
        for r in requests
    }
    monkeypatch.setattr(guide, "SLOW_MASK", slow_mask)
    cramped = Harness(tiny, cache_tokens=64, draft_path=str(tiny))
    cramped.backend.drafters[1].cost = 0.01
    for drafter in (FlawedDrafter(texts), cramped.backend.drafters[1]):
        cramped.backend.drafters, events, accepted = [drafter], [], 0
        for batch in (requests[:4], requests[4:8], requests[8:]):
            events += run_steps(engine := cramped.batch(batch, 4))
            accepted += engine.take_status().accepted_draft_tokens
        assert outcomes(events) == outcomes(plain)
        assert accepted
        assert any(isinstance(event, Preempted) for event in events)


def test_a_text_resumes_from_any_token_with_a_new_compiler(harness):
    request = harness.request(3, schema(SCHEMAS[0]), temperature=1)
    tokens = [event for event in harness.run([request]) if isinstance(event, GeneratedToken)]
    for cut in range(1, len(tokens), 3):
        resumed = replace(request, replay=[token.token_id for token in tokens[:cut]])
        engine = Engine(harness.backend, 1)
        engine.add(resumed, GrammarCompiler(harness.backend).guide(resumed))
        assert outcomes(run_steps(engine)) == outcomes(tokens[cut:])


@pytest.mark.parametrize("on_device", [False, True])
@pytest.mark.parametrize("temperature", [0, 1])
def test_the_grammar_outranks_what_would_break_it(harness, monkeypatch, temperature, on_device):
    monkeypatch.setattr(harness.backend, "samples_on_device", on_device)

    def say(pattern, *biased, **parameters):
        bias = [TokenBias(id, 100) for id in biased]
        return harness.say(regex(pattern), temperature=temperature, logit_bias=bias, **parameters)

    eos, (z,), (seven,), padding = 0, *map(harness.backend.tokenizer.encode, "z7"), checkpoints.VOCABULARY - 1
    assert say("7{3}", eos, z, padding) == say("7{3}", min_tokens=9) == ("777", "eos_token")
    assert say("7{1,6}", eos) == ("7", "eos_token")
    assert say("7{1,6}", eos, min_tokens=4) == ("7777", "eos_token")
    assert say("7{1,6}", eos, ignore_eos=True) == ("777777", "eos_token")
    assert say("7{2,6}", z, stop_token_ids=[z], ignore_eos=True) == ("77", "stop_sequence")
    assert say("[0-9]{4}", seven, repetition_penalty=1.01) == ("7777", "eos_token")
    assert say("12;34", stop=[";"]) == ("12", "stop_sequence")
    assert say("7{99}", length=3) == ("777", "length")


def test_reported_probabilities_are_the_models_own(harness):
    request = harness.request(0, regex("q"), alternatives=1)
    token = next(event for event in harness.run([request]) if isinstance(event, GeneratedToken))
    assert token.text == "q"
    assert token.logprob < token.scored.alternatives[0].logprob < 0


def test_json_never_has_two_blanks_between_its_parts(harness):
    blanks = [TokenBias(harness.backend.tokenizer.encode(blank)[0], 100) for blank in " \n\t"]
    pair = {"type": "array", "items": {"const": {"a": 1}}, "minItems": 2, "maxItems": 2}
    assert harness.say(schema(pair), logit_bias=blanks) == ('[{"a": 1}, {"a": 1}]', "eos_token")


@pytest.mark.parametrize("kind", ["sentencepiece", "encoder-decoder", "fallback"])
def test_other_tokenizers_and_runners(tmp_path, monkeypatch, kind):
    if kind == "encoder-decoder":
        tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoints.from_hub(checkpoints.FLAN_T5))
        model = "t5", checkpoints.T5 | {"vocab_size": 32128, "eos_token_id": 1}
    else:
        tokenizer = checkpoints.sentencepiece_tokenizer(tmp_path) if kind == "sentencepiece" else None
        name, options = checkpoints.SERVED["llama"] if tokenizer else checkpoints.FALLBACK["bloom"]
        model = name, options | {"eos_token_id": 2 if tokenizer else 0}
    harness = Harness(checkpoints.save_tiny(tmp_path, *model, tokenizer=tokenizer))
    monkeypatch.setattr(guide, "SLOW_MASK", -1)
    choices = ["yes", " not at all", "yes / no"] + ["龘 é\x7f\t\\"] * (kind != "encoder-decoder")
    pattern = r"[a-z]{2,5} \d/\w"
    constraints = [Constraint("choice", choices=[choice]) for choice in choices] + [regex(pattern)] * 4
    found = outcomes(harness.run([harness.request(id, one, temperature=2) for id, one in enumerate(constraints)], 4))
    assert [found[id][0] for id in range(len(choices))] == choices
    assert all(re.fullmatch(pattern, found[id][0]) for id in range(len(choices), len(constraints)))
    if kind == "encoder-decoder":  # T5 has no braces.
        *_, failure = harness.run([harness.request(0, regex("a[{]"))])
        assert (failure.bad_request, "no token of this model" in failure.message) == (True, True)


def test_a_wordpiece_tokenizer_is_refused_by_name(harness, monkeypatch):
    monkeypatch.setattr(harness.backend, "tokenizer", Tokenizer(transformers.BertTokenizer()))
    with pytest.raises(GrammarError, match="byte-level or SentencePiece"):
        GrammarCompiler(harness.backend).guide(harness.request(0, regex("a")))


class Gated:
    """A matcher whose later masks wait until they are let through."""

    def __init__(self, matcher):
        self.matcher, self.gate = matcher, threading.Event()

    def advance(self, token_ids):
        assert not token_ids or self.gate.wait(60)
        return self.matcher.advance(token_ids)


def test_the_batch_goes_on_without_a_job_whose_mask_is_late(harness, monkeypatch):
    monkeypatch.setattr(guide, "SLOW_MASK", -1)
    late, cancelled = (harness.request(id, regex("[a-z ]{20}"), temperature=1) for id in (1, 2))
    engine, matchers = harness.batch([harness.request(0, None, 30, ignore_eos=True)]), []
    for request in (late, cancelled):
        matchers.append(Gated(harness.compiler.guide(request)._matcher))
        engine.add(request, Guide(matchers[-1]))
    events = run_steps(engine, 31)
    assert [outcomes(events)[id][1] for id in range(3)] == ["length", None, None]
    engine.cancel(2)
    for matcher in matchers:
        matcher.gate.set()
    events += run_steps(engine)
    assert outcomes(events)[1] == outcomes(harness.run([late]))[1]
    assert outcomes(events)[2][1] is None
    assert not engine.scheduler.pool.ref_counts


def test_a_cancel_overtakes_a_job_that_is_being_prepared(harness):
    inbox, started, sent = SimpleQueue(), [], []
    jobs = GuidedJobs(harness.compiler, inbox.put, lambda job: started.append((job.id, job.guide)), sent.extend)
    for id, pattern in enumerate(["a", "b", "("]):
        assert jobs.take(harness.request(id, regex(pattern)))
    assert jobs.take(Cancel(0))
    assert not jobs.take(Cancel(7))
    for _ in range(3):
        assert jobs.take(inbox.get(timeout=60))
    assert [(id, type(made)) for id, made in started] == [(1, Guide)]
    assert [(type(event), event.id) for event in sent] == [(Failed, 2)]
    assert not jobs._waiting
