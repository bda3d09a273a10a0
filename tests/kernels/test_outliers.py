"""Activations of thousands of times the median, in the integer products and in the 16-bit cache."""

import math

import pytest
import torch
from torch.testing import assert_close

from rollserve_engine.kernels.cpu.kernels import CpuKernels
from rollserve_engine.kernels.cpu.matmul.outliers import find_float_columns, max_float_columns
from rollserve_engine.kernels.interface import AttentionConfig, CacheShape
from tests.kernels.test_cpu_kernels import REFERENCE, TARGETS, attend_in_steps
from tests.kernels.test_fixed_point import ALL_TARGETS, held

INPUTS = 531  # not a whole number of vectors, words or segments
CHANNELS = [0, 77, 78, 530]


@pytest.fixture(params=[(name, bits) for name in ALL_TARGETS for bits in (16, 8)], ids=str)
def kernels(request):
    name, bits = request.param
    torch.manual_seed(0)
    return CpuKernels(torch.int8 if bits == 8 else torch.bfloat16, 2, ALL_TARGETS[name], fixed_point=bits == 16)


def weights(outputs):
    return torch.randn(outputs, INPUTS).bfloat16().float()


def error(kernels, parts, x, gated=False):
    return (kernels.pack(parts, gated=gated)(x) - REFERENCE.pack(parts, gated=gated)(x)).square().mean().sqrt()


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("factor", [2.0**10, 2.0**14, 2.0**-14])
def test_a_factor_moved_from_some_columns_to_their_inputs_adds_no_error(kernels, factor, gated):
    parts, x = [weights(70), weights(70)], torch.randn(30, INPUTS)
    before = error(kernels, parts, x, gated)
    x[:, CHANNELS] *= factor
    for part in parts:
        part[:, CHANNELS] /= factor
    assert error(kernels, parts, x, gated) < 1.1 * before


def test_a_column_may_be_small_in_one_band_of_outputs_alone(kernels):
    weight, x = weights(192), torch.randn(30, INPUTS)
    before = error(kernels, [weight], x)
    weight[128:, 9] /= 2**14
    x[:, 9] *= 2**14
    assert (kernels.pack([weight])(x) - x @ weight.T)[:, 128:].square().mean().sqrt() < 1.1 * before
    assert torch.equal(held(kernels, weight)[:, 9], weight[:, 9])


@pytest.mark.parametrize("size", [1_000, 12_000])
def test_outliers_against_ordinary_weights_leave_their_neighbours_alone(kernels, size):
    weight, x = weights(70), torch.randn(30, INPUTS)
    linear, rounded = kernels.pack([weight]), held(kernels, weight).double()
    before = (linear(x) - x.double() @ rounded.T).std()
    x[:, CHANNELS] = size * torch.tensor([1, -1, 0.7, 1.2])
    float32_rounding = size * 2**-22
    assert (linear(x) - x.double() @ rounded.T).std() < 1.1 * before + float32_rounding


def test_a_row_does_not_depend_on_the_outliers_of_its_batch(kernels):
    weight, x = weights(70), torch.randn(130, INPUTS)
    weight[:, 3] /= 1000
    x[torch.rand(x.shape) < 0.002] *= 5000
    x[7], x[8, 100], x[9, 100], x[10, 3] = 0, math.inf, math.nan, math.inf
    linear = kernels.pack([weight])
    together = linear(x)
    assert_close(together, torch.cat([linear(row[None]) for row in x]), atol=0, rtol=0, equal_nan=True)
    assert not together[7].any()
    assert not together[8:11].isfinite().any()
    assert together[11:].isfinite().all()


@pytest.mark.parametrize("size", [1e-44, 1.0, 1e15])
def test_a_row_may_hold_any_number_of_outliers(kernels, size):
    weight, x = weights(70), torch.ones(40, INPUTS).tril() * size
    weight[:, 100:200] /= 1000  # more than there is room for
    expected = x @ held(kernels, weight).T
    assert_close(kernels.pack([weight])(x), expected, atol=max(0.3 * size, 1e-30), rtol=0.02)


def test_only_uneven_columns_stay_float_and_the_worst_come_first():
    torch.manual_seed(0)
    weight = weights(300) * torch.logspace(-3, 3, 300)[:, None]
    weight[:, 40:50] = weight[::7] = 0
    assert len(find_float_columns([weight])) == 0
    weight[:, 100:200] /= 40
    weight[:, 300] /= 5000
    columns = find_float_columns([weight])
    assert (len(columns), columns[0]) == (max_float_columns(INPUTS), 300)


@pytest.mark.parametrize("target", [name for name in TARGETS if TARGETS[name].converts_float16])
@pytest.mark.parametrize("number", [7e4, -7e4, math.inf, math.nan])
@pytest.mark.parametrize("part", [1, 2], ids=["key", "value"])
def test_what_a_float16_cache_cannot_hold_fails_its_token_and_none_before(target, part, number):
    torch.manual_seed(0)
    kernels, shape, rule = CpuKernels(torch.bfloat16, 1, TARGETS[target]), CacheShape(2, 24, 10), AttentionConfig(0.3)
    sequence = [torch.randn(9, 2, width) for width in (24, 24, 10)]
    (before,) = attend_in_steps(kernels, shape, rule, [sequence], [9])
    sequence[part][4, 0, -1] = number
    (after,) = attend_in_steps(kernels, shape, rule, [sequence], [9])
    assert torch.equal(after[:4], before[:4])
    assert after[4:, 0].isnan().all()
