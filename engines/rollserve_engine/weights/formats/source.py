"""What the readers share: the order of the inputs, constant zero points, and giving back the pages that were read."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from ...kernels.quantized import MatrixSource, QuantizedRows
from ...metadata.quantization.config import Quantization, QuantizationError
from ...metadata.quantization.scheme import Scheme
from ...metadata.quantization.stored import StoredMatrix
from ..mapping import drop_pages


class StoredSource(MatrixSource):
    scheme: Scheme
    has_whole_rows = True  # Each row's codes lie together, so their pages can be dropped as soon as they are read.

    def __init__(
        self, matrix: StoredMatrix, tensors: Mapping[str, Tensor], quantization: Quantization, *, mapped: bool
    ) -> None:
        """`mapped` says that the tensors are a file's, unchanged."""
        self.matrix, self.quantization, self._mapped = matrix, quantization, mapped
        self.shape, self.scheme = matrix.shape, matrix.scheme
        self.parts = {role: tensors[name] for role, name in matrix.parts.items()}
        self.order = self._find_order()
        if "zero_points" in self.parts:
            self.scheme = replace(self.scheme, zero_point=self.constant_zero_point())
        self._drop_all()

    @abstractmethod
    def codes(self, start: int, stop: int) -> Tensor:
        """Of these rows, in the order of the inputs."""

    def scales(self, start: int, stop: int) -> Tensor:
        return self.for_rows(self.parts["scales"], start, stop)

    def zero_points(self, start: int, stop: int) -> Tensor:
        """Only a format that stores them is asked."""
        raise NotImplementedError

    def constant_zero_point(self) -> int | None:
        least, most = self.zero_points(0, self.shape[0]).aminmax()
        return int(least) if least == most else None

    def for_rows(self, stored: Tensor, start: int, stop: int) -> Tensor:
        """[rows, groups], from a value for the whole tensor or for each channel, group or block."""
        rows = torch.arange(start, stop) // self.matrix.rows_per_scale
        return stored.reshape(len(stored) if stored.dim() else 1, -1).index_select(0, rows)

    def read(self, start: int, stop: int) -> QuantizedRows | Tensor:
        zero_points = self.zero_points(start, stop) if self.scheme.zero_point is None else None
        codes = self.in_order(self.codes(start, stop))
        rows = QuantizedRows(self.scheme, codes, self.scales(start, stop), zero_points=zero_points)
        self.release(start, stop)
        return rows

    def in_order(self, values: Tensor) -> Tensor:
        return values if self.order is None else values.gather(1, self.order.expand(values.shape))

    def release(self, start: int, stop: int) -> None:
        """Where a row is spread over all pages, to drop them after each read would map them all again for the next."""
        if stop == self.shape[0]:
            self._drop_all()
        elif self._mapped and self.has_whole_rows:
            codes = self.parts["codes"].flatten()
            drop_pages(codes[len(codes) * start // self.shape[0] : len(codes) * stop // self.shape[0]])

    def _drop_all(self) -> None:
        for tensor in self.parts.values() if self._mapped else ():
            drop_pages(tensor)

    def _find_order(self) -> Tensor | None:
        """Quantizing by the order of activations scatters each group over the row. This gathers them again."""
        indices = self.parts.get("group_indices")
        plain = torch.arange(self.shape[1]) // self.scheme.group
        if indices is None or (indices == plain).all() or (indices == -1).all():  # The last is an unused buffer.
            return None
        ordered, order = indices.sort(stable=True)
        if not (ordered == plain).all():
            problem = f"{self.matrix.parts['group_indices']} does not give groups of {self.scheme.group} inputs"
            raise QuantizationError(problem, "export the checkpoint again")
        return order
