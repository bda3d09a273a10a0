"""A GGUF file's tensors as a transformers checkpoint would have them. A matrix is read only when it is asked for."""

import os
import weakref
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...kernels.lazy_tensor import LazyTensor, Run
from ...kernels.quantized import MatrixSource, QuantizedRows
from ...metadata.files import DamagedFile
from ...metadata.gguf.model import DTYPES, GgufModel
from ...metadata.gguf.weight_names import EXPERT, Weight
from ..widening import WidenedMatrix
from .blocks import Bytes, unpack


class _OpenFile:
    """It is read and not mapped, so that no page of it stays with the process."""

    def __init__(self, path: Path) -> None:
        self._path, self._descriptor = path, os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)

    def read_into(self, out: Bytes, offset: int) -> None:
        left = memoryview(out.reshape(-1).data)
        while left:
            if not (count := os.preadv(self._descriptor, [left], offset)):
                raise DamagedFile(self._path, "is damaged or incomplete: it shrank while it was read")
            left, offset = left[count:], offset + count


class _StoredRows(MatrixSource):
    """A vector counts as a matrix of one column."""

    def __init__(self, weight: Weight, file: _OpenFile) -> None:
        tensor = weight.tensor
        self.shape = len(weight.rows), tensor.shape[-1] if len(tensor.shape) > 1 else 1
        self.scheme, self._type, self._file = tensor.type.scheme, tensor.type, file
        self._row_bytes = tensor.type.stored_bytes(self.shape[1])
        self._offset = tensor.offset + weight.rows.start * self._row_bytes
        self._places: NDArray[np.intp] | None = None
        if weight.swap:
            self._places = np.arange(self.shape[0]).reshape(weight.swap).swapaxes(1, 2).flatten()

    def _bytes(self, start: int, stop: int) -> Bytes:
        rows = np.empty((stop - start, self._row_bytes), np.uint8)
        if self._places is None:
            self._file.read_into(rows, self._offset + start * self._row_bytes)
            return rows
        places, order = np.unique(self._places[start:stop], return_inverse=True)
        gaps = np.flatnonzero(np.diff(places) > 1) + 1
        for first, adjacent in zip(places[[0, *gaps]].tolist(), np.split(rows, gaps), strict=True):
            self._file.read_into(adjacent, self._offset + first * self._row_bytes)
        return rows[order]

    def floats(self, start: int, stop: int) -> Tensor:
        rows = self._bytes(start, stop)
        if self.scheme is None:
            return torch.from_numpy(rows).view(getattr(torch, DTYPES[self._type.name])).float()
        import gguf  # It takes half a second, and only the widened types need it.

        return torch.from_numpy(gguf.dequantize(rows, gguf.GGMLQuantizationType[self._type.name]))

    def read(self, start: int, stop: int) -> QuantizedRows | Tensor:
        return unpack(self._type, self._bytes(start, stop)) if self.scheme else self.floats(start, stop)


def _tensor(weight: Weight, file: _OpenFile, dtype: torch.dtype) -> Tensor:
    rows = _StoredRows(weight, file)
    if len(weight.tensor.shape) == 1:
        return rows.floats(0, rows.shape[0]).flatten() - weight.added
    source = WidenedMatrix(rows.shape, rows.floats) if weight.tensor.type.is_widened else rows
    return LazyTensor([Run(source, 0, source.shape[0])], dtype, transposed=weight.transposed)


def read_weights(model: GgufModel) -> dict[str, Tensor]:
    """Each matrix is a `LazyTensor`, and each vector is in float32."""
    files, dtype = {path: _OpenFile(path) for path in model.files}, getattr(torch, model.config["dtype"])
    tensors = {}
    for name, weight in model.weights.items():
        count = len(weight.rows)
        for expert in range(weight.tensor.shape[0] if EXPERT in name else 1):
            one = replace(weight, rows=range(weight.rows.start + expert * count, weight.rows.stop + expert * count))
            tensors[name.replace(EXPERT, str(expert))] = _tensor(one, files[weight.tensor.file], dtype)
    return tensors
