"""The compiled mixture of experts, against a sum over each row's experts and against the torch reference."""

import math

import pytest
import torch

from rollserve_engine.kernels.cpu.kernels import CpuKernels
from rollserve_engine.kernels.interface import Routing, Rows
from rollserve_engine.kernels.lazy_tensor import LazyTensor
from rollserve_engine.kernels.reference import TorchKernels
from rollserve_engine.weights.widening import WidenedMatrix

EXPERTS, TOP_K, WIDTH, MAX_ROWS = 7, 3, 64, 250
GENERATOR = torch.Generator().manual_seed(0)
WEIGHTS = torch.randn(EXPERTS, WIDTH, WIDTH, generator=GENERATOR) / 8
X, LOGITS = (torch.randn(MAX_ROWS, width, generator=GENERATOR) for width in (WIDTH, EXPERTS))
LOGITS[:, 2] += 5  # It gets more rows than one tile holds,
LOGITS[:, 4] -= 50  # and this one gets none.
SCALES = torch.rand(EXPERTS, generator=GENERATOR) + 0.5


def mixture(kernels, parts, normalized=True):
    router, rows = kernels.router(Routing(EXPERTS, TOP_K, normalized, SCALES), MAX_ROWS), Rows(0)
    x, logits, out = (kernels.buffer(MAX_ROWS, width) for width in (WIDTH, EXPERTS, WIDTH))
    before, after = (kernels.buffer(MAX_ROWS * TOP_K, WIDTH) for _ in range(2))
    products = router.multiply([kernels.pack(own) for own in parts], before, after)
    ops = [router.route(logits, x, before, rows), products, router.combine(after, out, rows, accumulate=False)]
    program = kernels.program(ops)

    def run(given, scores):
        rows.value = count = len(given)
        x[:count], logits[:count] = given, scores
        program()
        return out[:count].to("cpu", copy=True)

    return run


def expected(normalized=True):
    weights = LOGITS.softmax(-1)
    weights = weights.where(weights >= weights.topk(TOP_K).values[:, -1:], 0)
    weights = weights / weights.sum(-1, keepdim=True) if normalized else weights
    return torch.einsum("re,eoi,ri->ro", weights * SCALES, WEIGHTS, X)


@pytest.mark.parametrize("normalized", [False, True])
@pytest.mark.parametrize("compiled", [False, True])
def test_each_row_is_the_weighted_sum_of_its_experts(compiled, normalized):
    kernels = CpuKernels(torch.float32, 2) if compiled else TorchKernels(torch.device("cpu"), torch.float32)
    parts = [[weight * math.nan if index == 4 else weight] for index, weight in enumerate(WEIGHTS)]
    torch.testing.assert_close(mixture(kernels, parts, normalized)(X, LOGITS), expected(normalized))


def test_experts_may_differ_in_format_and_a_row_has_the_same_bits_in_any_batch():
    def quantized(weight):
        return LazyTensor.of(WidenedMatrix(weight.shape, lambda start, stop: weight[start:stop]), torch.float32)

    forms = [lambda w: [w], lambda w: [quantized(w)], lambda w: [quantized(w[:40]), w[40:]]]
    kernels = CpuKernels(torch.bfloat16, 2, fixed_point=True)
    run = mixture(kernels, [forms[index % 3](weight) for index, weight in enumerate(WEIGHTS)])
    whole = run(X, LOGITS)
    assert (whole - expected()).norm() < 0.02 * whole.norm()
    for rows in (slice(0, 1), slice(5, 9), slice(100, 250)):
        assert torch.equal(run(X[rows], LOGITS[rows]), whole[rows])


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_a_row_of_broken_scores_spoils_no_other(bad):
    run, scores = mixture(CpuKernels(torch.float32, 2), [[weight] for weight in WEIGHTS]), LOGITS.clone()
    scores[1::2] = bad
    result = run(X, scores)
    assert result[1::2].isnan().all()
    assert torch.equal(result[::2], run(X, LOGITS)[::2])
