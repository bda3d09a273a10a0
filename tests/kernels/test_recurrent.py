"""Gated DeltaNet: the compiled kernel goes token by token, and torch's solves for many at once."""

import math

import pytest
import torch
from torch.testing import assert_close

from rollserve_engine.kernels.cpu.kernels import CpuKernels
from rollserve_engine.kernels.interface import DeltaWeights, StateShape
from rollserve_engine.kernels.reference import TorchKernels
from tests.kernels.test_cpu_kernels import target  # noqa: F401 - a fixture

LENGTH = 150


def run(kernels, shape, steps, spoilt=None):
    """Two sequences with the same inputs. Each step lists each one's updates."""
    torch.manual_seed(0)
    heads, cache = shape.value_heads, kernels.state_cache([StateShape(1, 1, 2, 2, 2), shape], 4)
    weights = DeltaWeights(
        torch.randn(shape.channels, shape.conv_length), torch.logspace(-2, 1, heads), torch.randn(heads)
    )
    inputs = [torch.randn(LENGTH, shape.channels + 2 * heads) * 3] * 2
    inputs[0][:, -1] += 30  # past the softplus's limit, so that this head forgets all
    if spoilt is not None:
        inputs[1] = inputs[1].index_fill(0, torch.tensor(spoilt), math.nan)
    outputs = [[], []]
    for step in steps:
        lengths = [sum(update[0] for update in updates) for updates in step]
        x = torch.cat([own[len(done) :][:length] for own, done, length in zip(inputs, outputs, lengths, strict=False)])
        x = x.to(kernels.device, kernels.dtype)
        out = x.new_empty(len(x), heads * shape.value_width)
        cache.begin_step(step)
        kernels.program(cache.gated_delta(1, *x.split([shape.channels, heads, heads], dim=1), out, weights))()
        for done, rows in zip(outputs, out.float().cpu().split(lengths), strict=False):
            done.extend(rows)
    return [torch.stack(rows) for rows in outputs]


WHOLE = [[[(LENGTH, -1, 0)], [(LENGTH, -1, 1)]]]
IN_PIECES = [
    [[(1, -1, 3)], [(16, -1, 0), (3, 0, 1)]],
    [[(70, 3, 3)], [(1, 1, 1)]],
    [[(9, 3, 2), (70, 2, 3)], [(130, 1, 0)]],
]


@pytest.mark.parametrize("shape", [StateShape(2, 4, 128, 128, 4), StateShape(3, 3, 7, 10, 2)])
def test_the_kernels_agree_and_the_compiled_one_has_the_same_bits_in_pieces(target, shape):  # noqa: F811
    compiled, reference = CpuKernels(torch.float32, 2, target), TorchKernels(torch.device("cpu"), torch.float32)
    whole = run(compiled, shape, WHOLE)
    assert_close(run(compiled, shape, IN_PIECES), whole, atol=0, rtol=0)
    assert_close(run(reference, shape, IN_PIECES), whole, atol=2e-3, rtol=0)


def test_a_bad_number_spoils_only_what_follows_in_its_own_sequence():
    good, bad = run(CpuKernels(torch.float32, 2), StateShape(1, 2, 8, 8, 4), IN_PIECES, spoilt=17)
    assert torch.equal(good[:17], bad[:17])
    assert good.isfinite().all()
    assert bad[17:].isnan().all()
