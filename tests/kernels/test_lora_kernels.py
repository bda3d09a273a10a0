"""The compiled low-rank addition against the torch one, and that against the plain formula."""

import pytest
import torch
from torch.testing import assert_close

from rollserve_engine.kernels.cpu.kernels import CpuKernels
from rollserve_engine.kernels.cpu.matmul.low_rank import CpuLowRank
from rollserve_engine.kernels.interface import Rows
from rollserve_engine.kernels.low_rank import Factors, StackedMatrix, TorchLowRank
from tests.kernels.test_cpu_kernels import REFERENCE, TARGETS

INPUTS, ROWS = 37, 16
PARTS = [
    StackedMatrix(2, 0, 35),
    StackedMatrix(0, 40, 3),
    StackedMatrix(1, 43, 32),
]  # Outputs 35 to 39 belong to no site.
RANKS = [{0: 1, 1: 6, 2: 9}, {2: 4}, {1: 3}, {0: 2}]
GROUPS = [[0, 2, 3, 4, 9, 10, 15], [1], [5, 14], [6, 7, 8, 11, 12]]  # Row 13 has no adapter.


@pytest.fixture(params=[*TARGETS, "torch"])
def pair(request):
    torch.manual_seed(0)
    if request.param == "torch":
        return REFERENCE, TorchLowRank(REFERENCE.device, REFERENCE.dtype)
    return CpuKernels(torch.float32, 2, TARGETS[request.param]), CpuLowRank(ROWS, 9, TARGETS[request.param])


def test_each_row_gets_its_own_adapters_addition(pair):
    kernels, low_rank = pair
    widths = {part.target: part.outputs for part in PARTS}
    adapters = [
        {site: Factors(torch.randn(INPUTS, rank), torch.randn(rank, widths[site])) for site, rank in ranks.items()}
        for ranks in RANKS
    ]
    x, before = kernels.buffer(ROWS, INPUTS).normal_(), torch.randn(ROWS, 75)
    expected = before.clone()
    for factors, rows in zip(adapters, GROUPS, strict=True):
        for site, first, outputs in PARTS:
            if site in factors:
                expected[rows, first : first + outputs] += x[rows] @ factors[site].down @ factors[site].up

    out = kernels.buffer(ROWS, 75).copy_(before)
    run = kernels.program([low_rank.add(x, out, PARTS)])
    low_rank.choose([(low_rank.hold(factors, 3), rows) for factors, rows in zip(adapters, GROUPS, strict=True)])
    run()
    assert_close(out, expected, atol=1e-4, rtol=1e-5)

    low_rank.choose([])
    out.copy_(before)
    run()
    assert torch.equal(out, before)


def test_the_gate_touches_only_the_live_rows(pair):
    kernels, low_rank = pair
    x, out = kernels.buffer(ROWS, 2 * INPUTS).normal_(), kernels.buffer(ROWS, INPUTS)
    kernels.program([low_rank.gate(x, out, Rows(9))])()
    assert_close(out[:9], torch.nn.functional.silu(x[:9, :INPUTS]) * x[:9, INPUTS:])
    assert not out[9:].any()
