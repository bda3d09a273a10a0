import pytest
import torch
import transformers

from rollserve_engine.generation.sampler import Sampler, candidates, gumbel_noise
from rollserve_engine.protocol.sampling_params import SamplingParams, TokenBias


def sampler(prompt=(0,), endings=(), **parameters):
    return Sampler(SamplingParams(100, **parameters), list(prompt), endings)


@pytest.mark.parametrize(
    "filters",
    [
        {"top_k": 7},
        {"top_p": 0.3},
        {"top_p": 0.99},
        {"min_p": 0.05},
        {"typical_p": 0.6},
        {"top_k": 900, "top_p": 0.9, "min_p": 0.01, "typical_p": 0.9},
    ],
)
def test_filters_keep_the_tokens_that_transformers_keeps(filters):
    warpers = {
        "top_k": transformers.TopKLogitsWarper,
        "top_p": transformers.TopPLogitsWarper,
        "min_p": transformers.MinPLogitsWarper,
        "typical_p": transformers.TypicalLogitsWarper,
    }
    logits = torch.randn(3000, dtype=torch.float64, generator=torch.Generator().manual_seed(0)) * 2
    expected = logits[None] / 0.8
    for name, value in filters.items():
        expected = warpers[name](value)(None, expected)
    ids, _ = candidates(logits, SamplingParams(1, temperature=0.8, **filters))
    assert sorted(ids.tolist()) == expected[0].isfinite().nonzero()[:, 0].tolist()


@pytest.mark.parametrize("varying", ["seed", "position"])
def test_draws_follow_the_distribution(varying):
    logits, draws = torch.tensor([2.0, 1.0, 0.0, -1.0, 1.5]), 4000
    running, counts = sampler(temperature=0.7), torch.zeros(5)
    for seed in range(draws):
        counts[(sampler(temperature=0.7, seed=seed) if varying == "seed" else running).choose(logits)] += 1
        running.accept(0)
    expected = (logits / 0.7).softmax(0) * draws
    assert ((counts - expected) ** 2 / expected).sum() < 18.5  # chi-squared, 4 degrees of freedom, p = 0.001


def test_a_tokens_noise_does_not_depend_on_which_others_are_candidates():
    everyone = gumbel_noise(5, 9, torch.arange(50_000))
    assert torch.equal(gumbel_noise(5, 9, torch.tensor([49_999, 3])), everyone[[49_999, 3]])
    assert everyone.mean() == pytest.approx(0.5772, abs=0.02)
    assert abs(torch.corrcoef(torch.stack([everyone[:-1], everyone[1:]]))[0, 1]) < 0.02


def test_repetition_penalty_covers_the_prompt_and_both_signs():
    assert sampler([0], repetition_penalty=2).choose(torch.tensor([3.0, 2.0])) == 1
    assert sampler([0], repetition_penalty=2).choose(torch.tensor([-2.0, -3.0])) == 1
    assert sampler([0], repetition_penalty=1e-300, temperature=1).choose(torch.tensor([1.0, 9.0])) == 0


@pytest.mark.parametrize(
    ("penalty", "choices"), [("presence_penalty", [0, 0, 0, 0]), ("frequency_penalty", [0, 0, 1, 0])]
)
def test_presence_and_frequency_count_only_what_was_generated(penalty, choices):
    running, logits, chosen = sampler([0, 0, 0], **{penalty: 0.6}), torch.tensor([1.0, 0.0]), []
    for _ in choices:
        chosen.append(running.choose(logits))
        running.accept(chosen[-1])
    assert chosen == choices
    assert sampler(**{penalty: 2}).choose(logits) == 0
    assert logits.tolist() == [1.0, 0.0]


def test_min_tokens_and_bias():
    running, logits = sampler(endings=[0], min_tokens=1), torch.tensor([9.0, 1.0, 0.0])
    assert running.choose(logits) == 1
    running.accept(1)
    assert running.choose(logits) == 0
    assert sampler(logit_bias=[TokenBias(2, 10)]).choose(logits) == 2
