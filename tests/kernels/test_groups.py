"""The products over quantized weights, against torch over the dequantized ones."""

import pytest
import torch
from torch.testing import assert_close

from rollserve_engine.kernels.cpu.kernels import CpuKernels
from rollserve_engine.kernels.interface import Rows
from rollserve_engine.kernels.lazy_tensor import is_quantized
from rollserve_engine.weights.views import take_columns
from tests.kernels.test_cpu_kernels import REFERENCE, TARGETS
from tests.support.quantized import SCHEMES, random_weight

# Without AVX2 all schemes share one product, so a few of them show that it works.
CASES = [
    (target, scheme) for target in TARGETS for scheme in SCHEMES if target != "sse2" or scheme in ("q4_k", "table")
]


@pytest.fixture
def host():
    torch.manual_seed(0)
    return CpuKernels(torch.float32, 2)


def exact_rows(rows, inputs):
    """Activations that 8 bits hold exactly, however they are cut into segments."""
    x = torch.randint(-127, 128, (rows, inputs)).float()
    x[:, ::16] = 127
    return x / 64


def assert_near(ours, expected, share):
    assert_close(ours, expected, rtol=0, atol=share * float(expected.square().mean().sqrt()))


@pytest.mark.parametrize(("target", "scheme"), CASES)
def test_codes_are_held_and_multiplied_as_stored(target, scheme):
    torch.manual_seed(0)
    kernels = CpuKernels(torch.float32, 2, TARGETS[target])
    inputs = 600  # It ends inside a chunk, a group, a segment and a block.
    weights, bias = [random_weight(scheme, outputs, inputs) for outputs in (40, 5, 27)], torch.randn(72)
    x = exact_rows(100, inputs)
    x[1], x[2] = 2.0, -2.0  # With the codes below, these give the largest sums.
    x[3, 77], x[3, 599] = 3e4, -2e4  # outliers
    for codes, value in zip(
        weights[0].runs[0].source.fields["codes"], (0, (1 << SCHEMES[scheme].bits) - 1), strict=False
    ):
        codes.fill_(value)
    ours, reference = kernels.pack(weights, bias), REFERENCE.pack(weights, bias)
    assert_near(ours.lookup(torch.arange(72)), reference.weight, 1e-5)
    together = ours(x)
    for row, expected in zip(together, reference(x), strict=True):
        assert_near(row, expected, 1e-4)
    for rows in range(14):
        assert torch.equal(ours(x[1 : 1 + rows]), together[1 : 1 + rows])


@pytest.mark.parametrize("scheme", ["q4_k", "q6_k", "awq", "table", "rows"])
@pytest.mark.parametrize("start", [192, pytest.param(96, marks=pytest.mark.slow)])
def test_a_rank_keeps_the_codes_of_columns_that_begin_inside_a_block(host, scheme, start):
    weight, x = random_weight(scheme, 40, 600), exact_rows(7, 600 - start)
    shard, expected = take_columns(weight, slice(start, 600)), weight.dequantized()[:, start:]
    assert is_quantized(shard)
    assert_near(host.pack([shard])(x), x @ expected.T, 1e-4)


@pytest.mark.parametrize(("scheme", "tolerance"), [("q4_0", 0.04), ("q8_0", 0.03)])
def test_ordinary_activations_lose_little(host, scheme, tolerance):
    weight, x = random_weight(scheme, 40, 600), torch.randn(20, 600) * torch.logspace(-20, 15, 20)[:, None]
    for row, expected in zip(host.pack([weight])(x), REFERENCE.pack([weight])(x), strict=True):
        assert_near(row, expected, tolerance)


def test_a_value_that_is_not_a_number_spoils_its_row_alone(host):
    x = torch.randn(4, 600)
    x[0, 599], x[2, 3], x[3] = torch.nan, torch.inf, 0
    out = host.pack([random_weight("q4_0", 40, 600)])(x)
    assert out.isfinite().any(1).tolist() == out.isfinite().all(1).tolist() == [False, True, False, True]


def test_reordered_inputs(host):
    weight, x = random_weight("awq", 40, 600, reordered=True), torch.randn(5, 600)
    ours, reference = host.pack([weight]), REFERENCE.pack([weight])
    assert_near(ours(x), reference(x), 0.04)
    assert_near(ours.lookup(torch.tensor([[3, 39]])), reference.lookup(torch.tensor([[3, 39]])), 1e-5)


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("second", ["q4_0", "q6_k", "dense", "reordered"])
def test_stacked_matrices_may_differ_in_format(host, second, gated):
    others = {"dense": torch.randn(37, 600) / 4, "reordered": random_weight("q4_0", 37, 600, reordered=True)}
    weights = [random_weight("q4_0", 37, 600), others[second] if second in others else random_weight(second, 37, 600)]
    bias, x = torch.randn(74), torch.randn(9, 600) / 8
    ours, reference = host.pack(weights, bias, gated=gated), REFERENCE.pack(weights, bias, gated=gated)
    assert_near(ours(x), reference(x), 0.1)
    out = torch.zeros(9, ours.outputs)
    host.program([ours.multiply(x, out, Rows(7))])()
    assert_close(out, torch.cat([ours(x)[:7], torch.zeros(2, ours.outputs)]))
    if not gated:
        assert_near(ours.lookup(torch.arange(74)), reference.weight, 1e-5)


def test_a_row_that_is_not_there_cannot_be_looked_up(host):
    with pytest.raises(IndexError):
        host.pack([random_weight("q4_0", 40, 600)]).lookup(torch.tensor([40]))
