"""The fixed-point products against the torch reference, over the same rounded weights."""

from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from rollserve_engine.kernels.cpu.kernels import CpuKernels
from rollserve_engine.kernels.cpu.matmul.dot_products import Operands
from rollserve_engine.kernels.interface import Rows
from rollserve_engine.metadata.roles import Role
from tests.kernels.test_cpu_kernels import REFERENCE, TARGETS

ALL_TARGETS = dict(TARGETS)
if "sse2" in TARGETS:  # With no features named, that one takes the portable code, as Arm does.
    ALL_TARGETS["sse2 pairs"] = replace(TARGETS["sse2"], features="+sse2")


@pytest.fixture(params=ALL_TARGETS.values(), ids=ALL_TARGETS)
def target(request):
    torch.manual_seed(0)
    return request.param


@pytest.fixture(params=[16, 8])
def bits(request):
    return request.param


@pytest.fixture
def kernels(target, bits):
    return CpuKernels(torch.int8, 2, target) if bits == 8 else CpuKernels(torch.bfloat16, 2, target, fixed_point=True)


@pytest.fixture
def short_sums(target, bits):
    """These leave a typical activation 25 steps, where a byte would give it 50."""
    return bits == 8 and Operands.fastest(torch.int8, target).short_sums


@pytest.fixture
def tolerance(bits, short_sums):
    """As a share of the typical output."""
    return 8e-2 if short_sums else {16: 1e-3, 8: 5e-2}[bits]


def held(kernels, weight):
    return kernels.pack([weight]).lookup(torch.arange(len(weight)))


def test_weights_are_within_half_a_step(kernels, bits):
    weight = (torch.randn(70, 600) * torch.logspace(-6, 3, 70)[:, None]).bfloat16().float()
    rounded = held(kernels, weight)
    assert (rounded - weight).abs().le(weight.abs().amax(1, keepdim=True) * {16: 1 / 4000, 8: 1 / 130}[bits]).all()
    assert bits == 8 or (rounded == weight).float().mean() > 0.95


def test_a_weight_that_is_not_a_number_spoils_its_output_alone(kernels):
    weight = torch.ones(3, 600)
    weight[0, 7], weight[2, 599] = torch.nan, torch.inf
    assert kernels.pack([weight])(torch.ones(1, 600)).isnan().tolist() == [[True, False, True]]


def test_product_on_odd_shapes(kernels, tolerance):
    for inputs, parts in [(1, [1]), (7, [33]), (531, [40, 5, 83])]:
        weights, bias = [torch.randn(outputs, inputs).bfloat16() for outputs in parts], torch.randn(sum(parts))
        weights[0][0] = 0
        ours, reference = kernels.pack(weights, bias), REFERENCE.pack([held(kernels, part) for part in weights], bias)
        for rows in [*range(15), 25, 200]:
            x = torch.randn(rows, inputs)
            assert_close(ours(x), reference(x), atol=tolerance * inputs**0.5, rtol=0)
        ids = torch.randperm(sum(parts))
        assert torch.equal(ours.lookup(ids), reference.lookup(ids))


def test_gated_product_of_transposed_weights_accumulates_into_its_live_rows(kernels, tolerance):
    weights, x, out = [torch.randn(7, 37).T for _ in range(2)], torch.randn(8, 7), torch.randn(8, 40)
    expected = out.clone()
    expected[:5, :37] += REFERENCE.pack([held(kernels, part) for part in weights], gated=True)(x[:5])
    kernels.program([kernels.pack(weights, gated=True).multiply(x, out[:, :37], Rows(5), accumulate=True)])()
    assert_close(out, expected, atol=8 * tolerance, rtol=0)


def test_no_sum_overflows_no_outlier_drowns_its_row_and_nan_stays(kernels, short_sums):
    # Parallel rows give the largest sums, and these lie on either side of a change of scale.
    weight, x = torch.ones(5, 30_208) * torch.tensor([1, 1, -0.996, 0.999, 0.9995])[:, None], torch.ones(5, 30_208)
    weight[1, 0], x[1, 0], x[2], x[3, 5], x[4, 30_207] = 0, 1e6, 0, torch.nan, torch.nan
    expected = x @ held(kernels, weight).T
    assert_close(kernels.pack([weight])(x), expected, atol=0, rtol=0.025 if short_sums else 0.01, equal_nan=True)


def test_parallel_rows_of_any_sparsity_neither_clip_nor_wrap(kernels):
    ranks = torch.stack(
        [torch.arange(64), torch.randperm(64), torch.arange(64).view(2, 16, 2).transpose(0, 1).flatten()]
    )
    rows = (ranks[:, None] < torch.arange(1, 65)[:, None]).flatten(0, 1).float()
    rows = torch.cat([rows, -rows])
    assert_close(kernels.pack([rows])(rows), rows @ held(kernels, rows).T, atol=0, rtol=0.02)


def test_a_row_does_not_depend_on_its_batch(kernels):
    linear, x = kernels.pack([torch.randn(100, 531)]), torch.randn(130, 531)
    assert torch.equal(linear(x), torch.cat([linear(row[None]) for row in x]))


def test_an_int8_head_keeps_the_small_activations_beside_a_large_one(target):
    kernels, weight, x = CpuKernels(torch.int8, 2, target), torch.randn(3200, 40), torch.randn(3, 40)
    x[:, 5] = 200
    head = kernels.pack([weight], role=Role.HEAD)
    assert_close(head(x), x @ head.lookup(torch.arange(len(weight))).T, atol=0.1, rtol=0)
