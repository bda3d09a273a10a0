"""Parts of a lazy matrix, as tensor parallelism cuts them."""

import pytest
import torch

from rollserve_engine.kernels.lazy_tensor import LazyTensor, is_quantized
from rollserve_engine.kernels.quantized import MatrixSource, QuantizedRows
from rollserve_engine.metadata.quantization.scheme import Scheme
from rollserve_engine.weights.views import by_rows, take_columns, take_rows


class WithEveryPart(MatrixSource):
    shape, scheme = (6, 176), Scheme(4, 16, zero_point=None, minimums=True, super_block=64)

    def __init__(self, order=None):
        torch.manual_seed(0)
        self.order, floats = order, [torch.randn(6, 3).half() for _ in range(2)]
        self.parts = [torch.randint(16, (6, 176)).byte(), *floats, torch.randint(16, (6, 11)).byte()]
        self.parts += [torch.randint(64, (6, 11)).char() for _ in range(2)]

    def read(self, start, stop):
        return QuantizedRows(self.scheme, *(part[start:stop] for part in self.parts))


@pytest.mark.parametrize(
    ("columns", "order", "block"),
    [
        (slice(0, 64), None, 64),
        (slice(64, 176), None, 64),
        (slice(32, 128), None, 32),
        (slice(96, 176), None, 32),
        (slice(0, 48), None, None),
        (slice(8, 176), None, None),
        (slice(0, 64), torch.arange(176).flip(0), None),
    ],
)
def test_columns_keep_their_codes_in_blocks_that_fit_the_cut(columns, order, block):
    matrix = LazyTensor.of(WithEveryPart(order), torch.float32)[1:]
    taken = take_columns(matrix, columns)
    assert (is_quantized(taken) and taken.runs[0].source.scheme.block) == (block or False)
    assert torch.equal(taken.dequantized(), matrix.dequantized()[:, columns])


def test_rows_keep_their_codes():
    matrix, rows = LazyTensor.of(WithEveryPart(), torch.float32), [slice(0, 2), slice(4, 6), slice(2, 3)]
    assert is_quantized(take_rows(matrix, rows))
    assert torch.equal(take_rows(matrix, rows).dequantized(), matrix.dequantized()[[0, 1, 4, 5, 2]])


def test_a_transposed_matrix_can_be_read_by_its_own_rows():
    matrix = LazyTensor.of(WithEveryPart(), torch.float32)
    assert torch.equal(by_rows(matrix.T)[3:9].dequantized(), matrix.dequantized().T[3:9])
