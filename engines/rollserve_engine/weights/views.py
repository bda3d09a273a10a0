"""Lazy matrices that read a part of another, or read it the other way round."""

from itertools import groupby

import torch
from torch import Tensor

from ..kernels.lazy_tensor import LazyTensor, Run
from ..kernels.quantized import MatrixSource, QuantizedRows
from ..metadata.quantization.scheme import GROUP_MULTIPLE


def _ranges(ids: Tensor) -> list[slice]:
    """Each run of consecutive ids."""
    runs = [list(run) for _, run in groupby(enumerate(ids.tolist()), lambda entry: entry[1] - entry[0])]
    return [slice(run[0][1], run[-1][1] + 1) for run in runs]


def take_rows(matrix: Tensor, ids: Tensor) -> Tensor:
    return torch.cat([matrix[rows] for rows in _ranges(ids)])


def take_columns(matrix: LazyTensor, ids: Tensor) -> LazyTensor:
    """The codes are kept if the columns are whole blocks. If not, the result is dense."""
    return LazyTensor([Run(_Columns(run.source, ids), run.start, run.stop) for run in matrix.runs], matrix.dtype)


class _Columns(MatrixSource):
    def __init__(self, source: MatrixSource, ids: Tensor) -> None:
        self._source, self._ids, self.shape = source, ids, (source.shape[0], len(ids))
        (self._range, *others), scheme = _ranges(ids), source.scheme
        if scheme and source.order is None and not others and scheme.group % GROUP_MULTIPLE == 0:
            ends_with_a_block = self._range.stop % scheme.block == 0 or self._range.stop == source.shape[1]
            self.scheme = scheme if self._range.start % scheme.block == 0 and ends_with_a_block else None

    def read(self, start: int, stop: int) -> QuantizedRows | Tensor:
        if self.scheme is None:
            return self._source.dequantize(start, stop)[:, self._ids]
        rows, block, group = self._source.read(start, stop), self.scheme.block, self.scheme.group
        assert isinstance(rows, QuantizedRows)

        def cut(part: Tensor, inputs_each: int) -> Tensor:
            return part[:, self._range.start // inputs_each : -(-self._range.stop // inputs_each)].contiguous()

        optional = [(rows.minimums, block), (rows.zero_points, group)]
        optional += [(rows.scale_multipliers, group), (rows.minimum_multipliers, group)]
        others = [None if part is None else cut(part, inputs_each) for part, inputs_each in optional]
        return QuantizedRows(self.scheme, cut(rows.codes, 1), cut(rows.scales, block), *others)


def by_rows(matrix: LazyTensor) -> LazyTensor:
    """The same values, from a source whose rows are its rows. A transposed matrix becomes dense."""
    return LazyTensor.of(_Transposed(matrix), matrix.dtype) if matrix.transposed else matrix


class _Transposed(MatrixSource):
    def __init__(self, matrix: LazyTensor) -> None:
        self.shape = matrix.shape[0], matrix.shape[1]
        self._pieces = [piece for run in matrix.runs for piece in run.pieces()]

    def read(self, start: int, stop: int) -> Tensor:
        columns = [piece.source.dequantize(piece.start, piece.stop)[:, start:stop].clone() for piece in self._pieces]
        return torch.cat(columns).T.contiguous()
