"""A GGUF file's tensors as a transformers checkpoint would have them. A matrix is read only when it is asked for."""

import os
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...kernels.lazy_tensor import LazyTensor, Run
from ...kernels.quantized import MatrixSource, QuantizedRows
from ...metadata.files import DamagedFile
from ...metadata.gguf.model import DTYPES, GgufModel
from ...metadata.gguf.weights.weight import EXPERT, Part, Swap, Weight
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


def _places(swap: Swap) -> NDArray[np.intp]:
    """Where the file has each of a checkpoint's rows, or columns."""
    return np.arange(np.prod(swap)).reshape(swap).swapaxes(1, 2).flatten()


class _PartReader:
    """Its rows are counted through the whole stack."""

    def __init__(self, part: Part, file: _OpenFile) -> None:
        self.part, self._file = part, file
        self._row_bytes = part.tensor.type.stored_bytes(part.layout[2])
        self._places = _places(part.swap) if part.swap else None

    def read(self, ids: NDArray[np.intp]) -> Bytes:
        matrices, rows = np.divmod(ids, len(self.part.rows))
        wanted = matrices * self.part.layout[1] + self.part.rows.start
        wanted += rows if self._places is None else self._places[rows]
        places, out = np.sort(wanted), np.empty((len(ids), self._row_bytes), np.uint8)
        gaps = np.flatnonzero(np.diff(places) > 1) + 1
        for first, adjacent in zip(places[[0, *gaps]].tolist(), np.split(out, gaps), strict=True):
            self._file.read_into(adjacent, self.part.tensor.offset + first * self._row_bytes)
        return out if self._places is None else out[np.searchsorted(places, wanted)]


class _StoredRows(MatrixSource):
    """The rows of one part, or of several of one type and size that take turns."""

    def __init__(self, readers: Sequence[_PartReader]) -> None:
        part, self._readers = readers[0].part, readers
        self.shape = len(readers) * part.layout[0] * len(part.rows), part.layout[2]
        self.scheme, self._type = part.tensor.type.scheme, part.tensor.type

    def _bytes(self, start: int, stop: int) -> Bytes:
        count = len(self._readers)
        if count == 1:
            return self._readers[0].read(np.arange(start, stop))
        ids = np.arange(start // count, -(-stop // count))
        rows = np.stack([reader.read(ids) for reader in self._readers], 1).reshape(len(ids) * count, -1)
        return rows[start % count :][: stop - start]

    def floats(self, start: int, stop: int) -> Tensor:
        rows = self._bytes(start, stop)
        if self.scheme is None:
            return torch.from_numpy(rows).view(getattr(torch, DTYPES[self._type.name])).float()
        import gguf  # It takes half a second, and only the widened types need it.

        return torch.from_numpy(gguf.dequantize(rows, gguf.GGMLQuantizationType[self._type.name]))

    def read(self, start: int, stop: int) -> QuantizedRows | Tensor:
        return unpack(self._type, self._bytes(start, stop)) if self.scheme else self.floats(start, stop)


def _sources(weight: Weight, files: Mapping[Path, _OpenFile]) -> list[MatrixSource]:
    readers = [_PartReader(part, files[part.tensor.file]) for part in weight.parts]
    sources: list[MatrixSource] = []
    for group in [readers] if weight.interleaved else [[reader] for reader in readers]:
        rows = _StoredRows(group)
        source = WidenedMatrix(rows.shape, rows.floats) if group[0].part.tensor.type.is_widened else rows
        if weight.column_swap:  # A block of codes spans several heads, so it is the inputs that are reordered.
            source.order = torch.from_numpy(_places(weight.column_swap).argsort())
        sources.append(source)
    return sources


def _tensors(name: str, weight: Weight, sources: Sequence[MatrixSource], dtype: torch.dtype) -> dict[str, Tensor]:
    count = weight.parts[0].layout[0]

    def matrix(index: int) -> list[Run]:
        return [Run(one, one.shape[0] // count * index, one.shape[0] // count * (index + 1)) for one in sources]

    if EXPERT in name:
        return {name.replace(EXPERT, str(index)): LazyTensor(matrix(index), dtype) for index in range(count)}
    runs = [run for index in range(count) for run in matrix(index)]
    if weight.small_shape is None:
        return {name: LazyTensor(runs, dtype, [count] * weight.stacked, weight.transposed)}
    values = torch.cat([run.source.dequantize(run.start, run.stop) for run in runs]).view(weight.small_shape)
    return {name: values.neg().log() if weight.negated_exp else values - weight.added}


def read_weights(model: GgufModel) -> dict[str, Tensor]:
    """Each matrix is a `LazyTensor`, and each small weight is in float32."""
    files, dtype = {path: _OpenFile(path) for path in model.files}, getattr(torch, model.config["dtype"])
    tensors: dict[str, Tensor] = {}
    for name, weight in model.weights.items():
        tensors |= _tensors(name, weight, _sources(weight, files), dtype)
    return tensors
