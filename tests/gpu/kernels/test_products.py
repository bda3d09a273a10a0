"""The products over quantized weights, against torch over the dequantized ones."""

import pytest
import torch

from rollserve_engine.kernels.interface import Rows
from rollserve_engine.kernels.reference import TorchKernels
from rollserve_engine.weights.views import take_columns
from tests.support.gpu import DEVICE, HAS_GPU, TOLERANCE, needs_gpu, noise, triton_kernels
from tests.support.quantized import SCHEMES, random_weight

REFERENCE = TorchKernels(torch.device("cpu"), torch.float32)
ROUTES = (1, 5, 40, 70)  # rows: without the matrix units, on them with two sizes of tile, and through cuBLAS
pytestmark = pytest.mark.slow


@pytest.fixture
def kernels():
    """In the type that models run in."""
    torch.manual_seed(0)
    return triton_kernels(torch.bfloat16 if HAS_GPU else torch.float16)


def assert_near(ours, expected):
    assert (ours.float().cpu() - expected).abs().max() < TOLERANCE[ours.dtype] * expected.abs().max()


def check_routes(kernels, weights, *, biased=False, gated=False, routes=ROUTES):
    bias = noise(kernels, sum(map(len, weights))).cpu() if biased else None
    ours, reference = (each.pack(weights, bias, gated=gated) for each in (kernels, REFERENCE))
    x = noise(kernels, max(routes), ours.inputs) / 8
    expected = reference(x.float().cpu())
    for rows in routes:
        assert_near(ours(x[None, :rows]), expected[None, :rows])
    if not gated:
        ids = torch.tensor([[ours.outputs - 1, 0, 3, ours.outputs // 2, 3]])
        assert_near(ours.lookup(ids.to(DEVICE)), reference.lookup(ids))
    return ours


@pytest.mark.parametrize("scheme", SCHEMES)
def test_every_scheme_on_every_route(kernels, scheme):
    inputs = 1064  # It ends inside a word of each plane, a group, a block and every tile.
    check_routes(kernels, [random_weight(scheme, outputs, inputs) for outputs in (5, 30)], biased=True)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_codes_take_the_memory_that_the_planner_counts(kernels, scheme):
    (matrix,) = kernels.pack([random_weight(scheme, 8, 4096)]).parts
    assert sum(values.nbytes for values in matrix.fields.values()) == SCHEMES[scheme].bytes(8 * 4096)


@pytest.mark.parametrize(("scheme", "columns"), [("q4_k", (96, 288)), ("awq", (48, 240)), ("rows", (7, 107))])
def test_a_ranks_share_of_the_columns_has_finer_groups(kernels, scheme, columns):
    linear = check_routes(kernels, [take_columns(random_weight(scheme, 9, 512), slice(*columns))], routes=(1, 5))
    assert linear.parts[0].format.bits


def test_float32_is_not_rounded():
    check_routes(triton_kernels(torch.float32), [random_weight("q5_k", 20, 300)])


def test_a_large_matrix_is_read_in_pieces_and_dequantized_in_slabs(kernels, monkeypatch):
    monkeypatch.setattr("rollserve_engine.kernels.lazy_tensor.READ_AT_ONCE", 1)
    monkeypatch.setattr("rollserve_engine.kernels.cuda.matrix.SLAB", 1)
    check_routes(kernels, [random_weight("awq", 150, 256)], biased=True, routes=[70])


@needs_gpu
def test_a_matrix_of_a_real_size(kernels):
    check_routes(kernels, [random_weight("awq", 4096, 14336)], routes=(1, 16, 64, 300))


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("second", ["q6_k", "dense", "reordered"])
def test_stacked_matrices_may_differ_in_format(kernels, second, gated):
    others = {"dense": torch.randn(21, 256) / 4, "reordered": random_weight("q4_0", 21, 256, reordered=True)}
    weights = [random_weight("q4_0", 21, 256), others[second] if second in others else random_weight(second, 21, 256)]
    check_routes(kernels, weights, biased=True, gated=gated, routes=(1, 70))


@pytest.mark.parametrize("accumulate", [False, True])
@pytest.mark.parametrize("rows", ROUTES)
def test_a_product_touches_only_its_live_rows_and_its_own_columns(kernels, rows, accumulate):
    weight, x, start = random_weight("q4_0", 21, 96), noise(kernels, 72, 100), noise(kernels, 72, 30)
    x[rows:], x[:, 96:], results = torch.nan, torch.nan, []
    for each in (kernels, REFERENCE):
        given, out = (tensor.to(each.device, each.dtype, copy=True) for tensor in (x, start))
        each.program([each.pack([weight]).multiply(given[:, :96], out[:, 4:25], Rows(rows), accumulate=accumulate)])()
        results.append(out)
    assert_near(*results)
