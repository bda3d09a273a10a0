"""Sampling a whole step at once against each request's own sampler. With a GPU, the batch runs there."""

import math
import random

import pytest
import torch

from rollserve_engine.generation import batch_sampler
from rollserve_engine.generation.batch_sampler import sample_batch
from rollserve_engine.generation.sampler import Sampler, SamplerState
from rollserve_engine.protocol.sampling_params import SamplingParams, TokenBias
from tests.support.gpu import DEVICE

VOCABULARY = 700
VALUES = {
    "temperature": [0.7, 1.0, 3.0, 1e-300, 1e300],
    "top_k": [1, 5, 200, 10**12],
    "top_p": [1e-9, 0.3, 0.95],
    "min_p": [0.02, 1.0],
    "typical_p": [0.2, 0.9],
    "repetition_penalty": [0.5, 1.8],
    "presence_penalty": [-2.0, 1.5],
    "frequency_penalty": [-1.0, 2.0],
    "logit_bias": [[TokenBias(3, 6.0), TokenBias(9, -100.0)], [TokenBias(4, 9.0), TokenBias(4, 2.0)]],
    "min_tokens": [5],
    "alternatives": [0, 1, 4],
}


def some_parameters(chance):
    chosen = {name: chance.choice(values) for name, values in VALUES.items() if chance.random() < 0.4}
    if chosen.get("temperature") == 1e300:  # All scores are then equal, so a cut has no right place.
        chosen = {"temperature": 1e300}
    usual = {"temperature": 1.2} if chance.random() < 0.6 else {}
    return SamplingParams(99, seed=chance.getrandbits(63), **usual | chosen)


def together(logits, samplers):
    return sample_batch([(row[None].to(DEVICE), one.state) for row, one in zip(logits, samplers, strict=True)])


@pytest.mark.parametrize("size", [1, 3, 24])
def test_every_mix_of_parameters_gives_the_tokens_of_the_host(size, monkeypatch):
    monkeypatch.setattr(batch_sampler, "SCORES_AT_ONCE", 10 * VOCABULARY)
    chance, generator = random.Random(size), torch.Generator().manual_seed(size)
    for _ in range(96 // size):
        samplers = [Sampler(some_parameters(chance), chance.choices(range(20), k=6), {0, 1}) for _ in range(size)]
        for _ in range(8):
            logits = torch.randn(size, VOCABULARY, generator=generator) * 2
            logits[:, :20] += 4  # so that the tokens with penalties, biases and bans are often in the running
            for row, sampler, choice in zip(logits, samplers, together(logits, samplers), strict=True):
                parameters, logprobs = sampler.state.parameters, row.log_softmax(0)
                assert choice.token_id == sampler.choose(row), parameters
                assert choice.logprob == pytest.approx(float(logprobs[choice.token_id]), abs=1e-4)
                assert dict(choice.alternatives) == pytest.approx(
                    {id: float(logprobs[id]) for id in logprobs.topk(parameters.alternatives or 0).indices.tolist()},
                    abs=1e-4,
                )
                sampler.accept(choice.token_id)


def test_among_equal_scores_a_cut_keeps_the_lowest_ids_whatever_the_neighbours():
    logits = torch.zeros(2, VOCABULARY, dtype=torch.bfloat16)
    neighbour = Sampler(SamplingParams(9, temperature=1, typical_p=0.5, min_p=0.1, top_p=0.5), [0], ())
    drawn = set()
    for seed in range(30):
        sampler = Sampler(SamplingParams(9, seed=seed, temperature=1, top_k=3), [0], ())
        (alone,) = together(logits[:1], [sampler])
        assert together(logits, [neighbour, sampler])[1] == alone
        drawn.add(alone.token_id)
    assert drawn == {0, 1, 2}


def test_no_score_is_read_before_the_end():
    """Tensors on the meta device have no values, so whatever would wait for a GPU raises there."""
    parameters = SamplingParams(9, **{name: values[0] for name, values in VALUES.items()})
    states = [SamplerState(parameters, 3, {1, 2}, {2: 1}, [0]), SamplerState(SamplingParams(9), 3, (), {}, ())]
    assert batch_sampler._sample_rows(torch.empty(2, VOCABULARY, device="meta"), states, top_n=3).shape == (2, 8)


def test_bad_logits_and_bad_ids_spoil_only_their_own_rows():
    logits = torch.arange(4.0).repeat(5, 1)
    logits[0, 1], logits[1, 2] = math.nan, math.inf
    sampled = SamplingParams(9, temperature=1e-3, top_p=0.5, typical_p=0.5)
    parameters = [
        sampled,
        sampled,
        SamplingParams(9, logit_bias=[TokenBias(4, 1.0)]),
        SamplingParams(9, min_tokens=1),
        sampled,
    ]
    choices = together(logits, [Sampler(parameters, [0], {77}) for parameters in parameters])
    assert [choice and choice.token_id for choice in choices] == [None, None, None, None, 3]
