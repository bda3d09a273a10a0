"""The compiled sampler against the one in torch."""

import random

import pytest
import torch

from rollserve_engine.generation.sampler import Sampler
from rollserve_engine.kernels.cpu.jit.threads import ThreadTeam
from rollserve_engine.kernels.cpu.sampling import NativeSampler
from rollserve_engine.protocol.sampling_params import SamplingParams, TokenBias
from tests.kernels.test_cpu_kernels import TARGETS

CHOICES = {
    "temperature": [1e-300, 1e-4, 0.7, 1.0, 2.0, 1e19],
    "top_k": [0, 0, 1, 2, 40, 10**6],
    "top_p": [1.0, 0.0, 1e-4, 0.5, 0.9, 0.99],
    "min_p": [0.0, 0.0, 0.05, 1.0],
    "repetition_penalty": [1.0, 1.3, 0.5],
    "frequency_penalty": [0.0, 0.0, 0.5],
    "min_tokens": [0, 0, 3],
    "logit_bias": [[], [], [TokenBias(1, 5.0)]],
}


@pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)
@pytest.mark.parametrize("width", [3, 1001])
def test_it_draws_the_same_tokens(target, width):
    kernel, chance = NativeSampler(width, target, ThreadTeam(2)), random.Random(0)
    torch.manual_seed(0)
    for seed in range(100):
        parameters = SamplingParams(9, seed, **{name: chance.choice(values) for name, values in CHOICES.items()})
        if parameters.temperature > 1e9:  # All are then equally likely, and a cut among equals is arbitrary.
            parameters.top_p = 1.0
        native, reference = (Sampler(parameters, [0, 2, 2], [0], way) for way in (kernel, None))
        for _ in range(6):
            logits = torch.randn(width) * chance.choice([0.3, 4, 50])
            token = native.choose(logits)
            assert token == reference.choose(logits), parameters
            native.accept(token)
            reference.accept(token)


def test_rows_drawn_together_get_their_own_tokens_and_gaps():
    torch.manual_seed(0)
    kernel, rows = NativeSampler(5000, TARGETS["host"], ThreadTeam(3)), torch.randn(40, 5000) * 4
    parameters = [
        SamplingParams(1, seed, temperature=1, top_p=0.9, repetition_penalty=1 + seed) for seed in range(len(rows))
    ]
    pairs = list(zip(parameters, rows, strict=True))
    drawn = kernel([Sampler(one, [int(row.argmax())], [], kernel).kernel_request(row) for one, row in pairs])
    tokens = [Sampler(one, [int(row.argmax())], []).choose(row) for one, row in pairs]
    assert drawn == [(token, float(row[token] - row.max())) for token, row in zip(tokens, rows, strict=True)]


@pytest.mark.parametrize("penalty", [1e-300, 1.8e19])
def test_extremes_give_a_token(penalty):
    kernel = NativeSampler(4, TARGETS["host"], ThreadTeam(1))
    for logits in ([0.0, 1.0, -1.0, -torch.inf], [0.0] * 4, [-torch.inf, -torch.inf, 3e38, -3e38]):
        sampler = Sampler(
            SamplingParams(1, temperature=1, top_k=3, top_p=0.9, repetition_penalty=penalty), [1, 2], [], kernel
        )
        assert logits[sampler.choose(torch.tensor(logits))] > -torch.inf
