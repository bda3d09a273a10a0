"""Lazy matrices that read a part of another, or read it the other way round."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ..kernels.lazy_tensor import LazyTensor, Run
from ..kernels.quantized import MatrixSource, QuantizedRows
from ..metadata.quantization.scheme import GROUP_MULTIPLE, Scheme


def take_rows(matrix: Tensor, rows: Sequence[slice]) -> Tensor:
    return matrix[rows[0]] if len(rows) == 1 else torch.cat([matrix[some] for some in rows])


def has_reordered_inputs(matrix: Tensor) -> bool:
    """As with GPTQ's `desc_act`: each group's inputs are scattered over the row."""
    return isinstance(matrix, LazyTensor) and any(run.source.order is not None for run in matrix.runs)


def take_columns(matrix: Tensor, columns: slice) -> Tensor:
    """Codes are kept, unless the inputs are reordered or the cut is at no multiple of `GROUP_MULTIPLE`."""
    if not isinstance(matrix, LazyTensor) or matrix.transposed:
        return matrix[:, columns]
    return LazyTensor([Run(_Columns(run.source, columns), run.start, run.stop) for run in matrix.runs], matrix.dtype)


def _cut_scheme(scheme: Scheme, columns: slice, inputs: int) -> Scheme | None:
    """A group or a super-block that is cut becomes smaller ones with the same scales, so no weight changes."""
    if scheme.group >= inputs and not scheme.super_block:
        return replace(scheme, group=columns.stop - columns.start)
    block = math.gcd(scheme.block, columns.start, columns.stop % inputs)
    if block == scheme.block:
        return scheme
    # The kernels take a super-block's minimums in pairs.
    group = math.gcd(scheme.group, block // 2 if scheme.super_block and scheme.minimums else block)
    if group % GROUP_MULTIPLE:
        return None
    return replace(scheme, group=group, super_block=block if scheme.super_block else None)


class _Columns(MatrixSource):
    def __init__(self, source: MatrixSource, columns: slice) -> None:
        self._source, self._columns, self.shape = source, columns, (source.shape[0], columns.stop - columns.start)
        if source.scheme and source.order is None:
            self.scheme = _cut_scheme(source.scheme, columns, source.shape[1])

    def read(self, start: int, stop: int) -> QuantizedRows | Tensor:
        if self.scheme is None:
            return self._source.dequantize(start, stop)[:, self._columns]
        rows = self._source.read(start, stop)
        assert isinstance(rows, QuantizedRows)
        first, end = self._columns.start, self._columns.stop
        blocks = torch.arange(first, end, self.scheme.block) // rows.scheme.block
        groups = torch.arange(first, end, self.scheme.group) // rows.scheme.group
        optional = [(rows.minimums, blocks), (rows.zero_points, groups)]
        optional += [(rows.scale_multipliers, groups), (rows.minimum_multipliers, groups)]
        others = [None if part is None else part[:, index] for part, index in optional]
        return QuantizedRows(self.scheme, rows.codes[:, first:end].contiguous(), rows.scales[:, blocks], *others)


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
