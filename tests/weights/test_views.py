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
    ("columns", "order", "keeps_codes"),
    [
        (range(64), None, True),
        (range(64, 176), None, True),
        (range(32, 128), None, False),
        (range(96), None, False),
        ([*range(64), *range(128, 176)], None, False),
        (range(64), torch.arange(176).flip(0), False),
    ],
)
def test_columns_keep_their_codes_if_they_are_whole_blocks(columns, order, keeps_codes):
    matrix, ids = LazyTensor.of(WithEveryPart(order), torch.float32)[1:], torch.tensor(columns)
    taken = take_columns(matrix, ids)
    assert is_quantized(taken) == keeps_codes
    assert torch.equal(taken.dequantized(), matrix.dequantized()[:, ids])


def test_rows_keep_their_codes():
    matrix, ids = LazyTensor.of(WithEveryPart(), torch.float32), torch.tensor([0, 1, 4, 5, 2])
    assert is_quantized(take_rows(matrix, ids))
    assert torch.equal(take_rows(matrix, ids).dequantized(), matrix.dequantized()[ids])


def test_a_transposed_matrix_can_be_read_by_its_own_rows():
    matrix = LazyTensor.of(WithEveryPart(), torch.float32)
    assert torch.equal(by_rows(matrix.T)[3:9].dequantized(), matrix.dequantized().T[3:9])
