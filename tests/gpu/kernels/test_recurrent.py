"""Gated DeltaNet in Triton, against torch's."""

import pytest
import torch
from torch.testing import assert_close

from rollserve_engine.kernels.interface import StateShape
from tests.gpu.kernels.test_products import REFERENCE
from tests.kernels.test_recurrent import IN_PIECES, run
from tests.support.gpu import HAS_GPU, TOLERANCE, triton_kernels

pytestmark = pytest.mark.slow
SHORT = [
    [[(1, -1, 3)], [(9, -1, 0), (2, 0, 1)]],
    [[(10, 3, 3)], [(1, 1, 1)]],
    [[(2, 3, 2), (1, 2, 3)], [(3, 1, 0)]],
]
STEPS = IN_PIECES if HAS_GPU else SHORT


@pytest.mark.parametrize("shape", [StateShape(1, 2, 128, 64, 4), StateShape(3, 3, 7, 10, 2)], ids=str)
def test_states_are_carried_across_steps_and_slots(kernels, shape):
    tolerance = 5 * TOLERANCE[kernels.dtype]
    for ours, expected in zip(run(kernels, shape, STEPS), run(REFERENCE, shape, STEPS), strict=True):
        assert (ours - expected).norm() < tolerance * expected.norm()


def test_more_sequences_than_programs_and_a_bad_number_in_one(monkeypatch):
    kernels, shape = triton_kernels(torch.float32), StateShape(1, 2, 8, 8, 4)
    monkeypatch.setattr("rollserve_engine.kernels.cuda.states.SEQUENCES_AT_ONCE", 1)
    (good, bad), (expected, _) = run(kernels, shape, SHORT, spoilt=10), run(REFERENCE, shape, SHORT)
    assert_close((good, bad[:10]), (expected, expected[:10]), atol=1e-4, rtol=0)
    assert bad[10:].isnan().all()
