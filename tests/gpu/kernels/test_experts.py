"""A mixture of experts in one launch, against torch's loop over them."""

import math

import pytest
import torch

from tests.gpu.kernels.test_products import REFERENCE, assert_near, kernels  # noqa: F401 - a fixture
from tests.kernels.test_experts import EXPERTS, LOGITS, WEIGHTS, WIDTH, X, mixture
from tests.support.quantized import random_weight

pytestmark = pytest.mark.slow
# Both sides must choose the same experts, whatever type they hold the scores in.
SCORES = LOGITS.argsort().argsort().float() / 2
FORMS = {
    "dense": lambda index: [WEIGHTS[index] * math.nan if index == 4 else WEIGHTS[index]],
    "quantized": lambda index: [random_weight("table", WIDTH, WIDTH)],
    "two formats in each": lambda index: [random_weight("q4_0", 40, WIDTH), WEIGHTS[index, 40:]],
    "unlike one another": lambda index: [random_weight("q4_0", WIDTH, WIDTH) if index % 2 else WEIGHTS[index]],
    "reordered": lambda index: [random_weight("q4_0", WIDTH, WIDTH, reordered=True)],
}


@pytest.mark.parametrize("form", FORMS)
def test_each_row_is_the_weighted_sum_of_its_experts(kernels, form):  # noqa: F811
    parts = list(map(FORMS[form], range(EXPERTS)))
    ours, reference = mixture(kernels, parts), mixture(REFERENCE, parts)
    assert kernels.waits_for_device == (form in ("unlike one another", "reordered"))
    for rows in (70, 20, 1):
        assert_near(ours(X[:rows], SCORES[:rows]), reference(X[:rows], SCORES[:rows]))


def test_a_row_of_broken_scores_spoils_no_other(kernels):  # noqa: F811
    run, scores = mixture(kernels, [[weight] for weight in WEIGHTS]), SCORES[:8].clone()
    scores[1::2] = math.nan
    assert torch.equal(run(X[:8], scores)[::2], run(X[:8], SCORES[:8])[::2])
