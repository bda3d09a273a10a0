"""The int8 product against the torch reference over the same rounded weights."""

from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from rollserve_engine.kernels.cpu.int8 import quantize
from rollserve_engine.kernels.cpu.kernels import CpuKernels
from rollserve_engine.kernels.interface import Rows
from tests.kernels.test_cpu_kernels import REFERENCE, TARGETS

ALL_TARGETS = dict(TARGETS)
if "sse2" in TARGETS:  # With no features named, that one takes the portable code, as Arm does.
    ALL_TARGETS["sse2 pairs"] = replace(TARGETS["sse2"], features="+sse2")


@pytest.fixture(params=ALL_TARGETS.values(), ids=ALL_TARGETS)
def kernels(request):
    torch.manual_seed(0)
    return CpuKernels(torch.int8, 2, request.param)


def rounded(weight):
    integers, scales = quantize(weight)
    assert (integers * scales - weight).abs().le(scales * 0.5001).all()
    return integers * scales


def test_product_on_odd_shapes(kernels):
    for inputs, parts in [(1, [1]), (7, [33]), (130, [40, 5, 83])]:
        weights, bias = [torch.randn(outputs, inputs).bfloat16() for outputs in parts], torch.randn(sum(parts))
        weights[0][0] = 0
        ours, reference = kernels.pack(weights, bias), REFERENCE.pack(list(map(rounded, weights)), bias)
        for rows in [*range(15), 25, 200]:
            x = torch.randn(rows, inputs)
            assert_close(ours(x), reference(x), atol=3e-3, rtol=1e-4)
        ids = torch.randperm(sum(parts))
        assert torch.equal(ours.lookup(ids), reference.lookup(ids))


def test_gated_product_of_transposed_weights_accumulates_into_its_live_rows(kernels):
    weights, x, out = [torch.randn(7, 37).T for _ in range(2)], torch.randn(8, 7), torch.randn(8, 40)
    expected = out.clone()
    expected[:5, :37] += REFERENCE.pack(list(map(rounded, weights)), gated=True)(x[:5])
    kernels.program([kernels.pack(weights, gated=True).multiply(x, out[:, :37], Rows(5), accumulate=True)])()
    assert_close(out, expected, atol=3e-3, rtol=1e-3)


def test_no_sum_overflows_no_outlier_drowns_its_row_and_nan_stays(kernels):
    weight, x = torch.ones(2, 30_000), torch.ones(4, 30_000)
    weight[1, 0], x[1, 0], x[2], x[3, 5] = 0, 1000, 0, torch.nan
    assert_close(kernels.pack([weight])(x), x @ weight.T, atol=0, rtol=0.01, equal_nan=True)


def test_a_row_does_not_depend_on_its_batch(kernels):
    linear, x = kernels.pack([torch.randn(100, 130)]), torch.randn(130, 130)
    assert torch.equal(linear(x), torch.cat([linear(row[None]) for row in x]))
