"""The rounding behind `option.quantize=int4`."""

import pytest
import torch

from rollserve_engine.metadata.quantization.int4 import int4_scheme
from rollserve_engine.metadata.roles import Role
from rollserve_engine.weights.dense import as_lazy
from rollserve_engine.weights.int4 import RoundedMatrix


def rounded(weight, role=Role.MLP_UP, threads=2):
    matrix = RoundedMatrix(as_lazy(weight), int4_scheme(role, weight.shape[1]), threads)
    return matrix.dequantize(0, len(weight))


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


# Rounding each group between its extremes gives 7.8% with 4 bits, and 4.3% and 2.2% with the others.
@pytest.mark.parametrize(("role", "error"), [(Role.MLP_UP, 0.072), (Role.MLP_DOWN, 0.041), (Role.HEAD, 0.0205)])
def test_the_search_beats_plain_rounding_at_any_size_of_weight(role, error):
    sizes = torch.logspace(-12, 6, 64)[:, None]
    weight = torch.randn(64, 512) * sizes
    assert ((rounded(weight, role) - weight) / sizes).std() < error


@pytest.mark.parametrize("role", [Role.MLP_UP, Role.HEAD])
def test_rows_of_any_width_and_content(role):
    weight = torch.randn(6, 200)
    weight[0], weight[1], weight[2], weight[3, 199], weight[4, 0] = 0, 3, weight[2] + 50, torch.nan, torch.inf
    result = rounded(weight, role)
    assert result.isfinite().all(1).tolist() == [True, True, True, False, False, True]
    assert not result[0].any()
    for row in (1, 2, 5):
        assert (result[row] - weight[row]).norm() < 0.09 * weight[row].norm()


def test_a_row_does_not_depend_on_its_neighbours_or_the_thread_count():
    weight = torch.randn(300, 512)
    assert torch.equal(rounded(weight)[7:9], rounded(weight[7:9], threads=1))
