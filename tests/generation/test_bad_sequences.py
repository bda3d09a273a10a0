"""`bad_sequences` on a tiny random model with a real tokenizer."""

import random
import re

import pytest

from rollserve_engine.generation.bad_sequences import BadSequences
from rollserve_engine.generation.engine import Engine
from rollserve_engine.grammars.compiler import GrammarCompiler
from rollserve_engine.protocol.generate import Failed, Generate, GeneratedToken
from rollserve_engine.protocol.sampling_params import Constraint, SamplingParams
from rollserve_engine.schemas.request import GenerationRequest, InvalidRequest
from tests.generation.test_speculation import Oracle
from tests.support.checkpoints import SERVED, save_tiny
from tests.support.in_process import load, run_steps, tokens_of

PROMPT = [5, 6, 7]


@pytest.fixture(scope="module")
def backend(tmp_path_factory):
    return load(save_tiny(tmp_path_factory.mktemp("tiny"), *SERVED["llama"]), threads=1)


def run(backend, *parameters, replay=()):
    engine = Engine(backend, 4)
    for id, one in enumerate(parameters):
        request = Generate(id, PROMPT, one, list(replay))
        engine.add(request, GrammarCompiler(backend).guide(request) if one.constraint else None)
    return run_steps(engine)


def text_of(events):
    return "".join(event.text for event in events if isinstance(event, GeneratedToken) and event.id == 0)


def test_exactly_the_tokens_that_complete_a_string_are_banned(backend):
    tokenizer, size = backend.tokenizer, backend.capacity.vocabulary_size
    bad = ["he d", "dog c", "aab", "é!", "n"]
    follower, text = BadSequences(SamplingParams(1, bad_sequences=bad), tokenizer, size), b""
    plain = [id for id in range(size) if id not in tokenizer.special_ids]
    for token_id in tokenizer.encode("The  dog aaa é he", add_special_tokens=False):
        follower.add(token_id)
        follower.add(min(tokenizer.special_ids))  # It is left out of the text, and so breaks no string.
        text += tokenizer.token_bytes.of(token_id)
        completing = [id for id in plain if any(one.encode() in text + tokenizer.token_bytes.of(id) for one in bad)]
        assert [id for id in range(size) if not follower.allowed >> id & 1] == completing


@pytest.mark.parametrize("sampling", [{}, {"temperature": 0.8, "top_p": 0.9}, {"temperature": 1, "typical_p": 0.9}])
def test_the_text_is_the_same_on_every_path(backend, monkeypatch, sampling):
    monkeypatch.setattr(backend, "drafters", [])
    free = SamplingParams(24, seed=3, ignore_eos=True, **sampling)
    unbanned = run(backend, free)
    readable = max(text_of(unbanned).split("\ufffd"), key=len)
    banning = SamplingParams(24, seed=3, ignore_eos=True, bad_sequences=[readable[:4], "e"], **sampling)
    alone = run(backend, banning)
    tokens = tokens_of(alone, 0)
    assert not any(text in text_of(alone) for text in banning.bad_sequences)
    assert tokens_of(run(backend, banning, replay=tokens[:9]), 0) == tokens[9:]
    for on_device in (False, True):
        monkeypatch.setattr(backend, "samples_on_device", on_device)
        together = run(backend, banning, free)
        assert (tokens_of(together, 0), tokens_of(together, 1)) == (tokens, tokens_of(unbanned, 0))
    monkeypatch.setattr(backend, "samples_on_device", False)
    for drafted in (tokens, tokens_of(unbanned, 0)):
        monkeypatch.setattr(backend, "drafters", [Oracle([PROMPT + drafted], random.Random(0))])
        assert tokens_of(run(backend, banning), 0) == tokens


@pytest.mark.parametrize("on_device", [False, True])
def test_a_constraint_applies_too(backend, monkeypatch, on_device):
    def banning(pattern):
        return SamplingParams(
            24, temperature=1, constraint=Constraint("regex", regex=pattern), bad_sequences=["ab", "aa"]
        )

    monkeypatch.setattr(backend, "samples_on_device", on_device)
    events = run(backend, banning("[abc]{20}"), banning("cab"))
    assert re.fullmatch("(?!.*a[ab])[abc]{20}", text_of(events))
    (failed,) = (event for event in events if isinstance(event, Failed))
    assert (failed.id, failed.bad_request) == (1, True)
    assert "`bad_sequences` forbids every token that `regex` allows" in failed.message


def test_forbidden_choices_are_dropped():
    def choices(*bad):
        parameters = SamplingParams(9, constraint=Constraint("choice", choices=["cat", "dog"]), bad_sequences=[*bad])
        return GenerationRequest(["x"], parameters).parameters.constraint.choices

    assert choices("at") == ["dog"]
    with pytest.raises(InvalidRequest, match="every choice"):
        choices("at", "o")
