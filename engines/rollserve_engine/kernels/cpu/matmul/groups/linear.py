"""A linear layer over quantized weights."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ....interface import Consumed, Rows
from ....lazy_tensor import READ_AT_ONCE, LazyTensor
from ....quantized import MatrixSource, QuantizedRows
from ...jit.compiler import Grid, NativeOp, kernel
from ...jit.target import Target
from ...jit.threads import ThreadTeam
from ...memory import Arena, shared_scratch
from ..fixed_point import ROWS_PER_TASK
from ..linear import PanelLinear
from ..outliers import FloatInputs
from .activations import Slot, quantize_rows
from .layout import Layout
from .product import dequantize, product


class GroupLinear(PanelLinear):
    """All its rows have the scheme and the order of inputs of `like`."""

    def __init__(
        self, outputs: int, gated: bool, like: MatrixSource, target: Target, team: ThreadTeam, arena: Arena
    ) -> None:
        super().__init__(like.shape[1], outputs, gated, target, team)
        assert like.scheme
        self._layout = Layout.choose(like.scheme, self.inputs, target)
        self._order = None if like.order is None else like.order.to(torch.int32, copy=True)
        self._weights = arena.zeros(self._panels, *self._layout.panel_shape(self.inputs), dtype=torch.uint8)

    def _fill_weights(self, parts: Sequence[Tensor], consumed: Consumed) -> None:
        # Gated, a panel holds a vector of gates and the vector that they gate.
        sides = parts if self._gated else [torch.cat(list(parts))]
        per_panel = 2 * self._target.lanes // len(sides)
        at_once = max(1, READ_AT_ONCE // (per_panel * self.inputs))
        for first in range(0, self._panels, at_once):
            panels = self._weights[first : first + at_once]
            read = [
                self._read(side[first * per_panel :][: len(panels) * per_panel], len(panels), per_panel)
                for side in sides
            ]
            self._layout.pack({name: _joined([side[name] for side in read], 1) for name in read[0]}, panels)

    def _read(self, matrix: Tensor, panels: int, per_panel: int) -> dict[str, Tensor]:
        """The fields of its `QuantizedRows`, as [panels, outputs, values], with zeros after its last row."""
        assert isinstance(matrix, LazyTensor)
        pieces = [run.source.read(run.start, run.stop) for run in matrix.runs]
        assert all(isinstance(piece, QuantizedRows) for piece in pieces)
        fields = {}
        for name in ("codes", *self._layout.header):
            values = [getattr(piece, name) for piece in pieces]
            if missing := panels * per_panel - len(matrix):
                values.append(values[0].new_zeros(missing, values[0].shape[1]))
            fields[name] = _joined(values, 0).contiguous().view(panels, per_panel, -1)
        return fields

    def _bind(self, x: Tensor, grid: Grid, shared: dict[str, Any]) -> NativeOp:
        layout = self._layout
        scratch = shared_scratch(layout, -(-self.inputs // layout.segment), len(x), Slot.size(layout))
        floats = shared_scratch(FloatInputs, FloatInputs.words(self.inputs), len(x))
        arguments: dict[str, Any] = {"scratch": scratch, "segment_stride": scratch.stride(0)}
        arguments |= {"float_inputs": floats, "float_inputs_stride": floats.stride(0)}
        arguments |= {"float_columns": 0, "float_column_count": 0, "order": self._order}
        first = kernel(quantize_rows, self._target, layout, self.inputs, self._order is not None).bind(
            Grid(grid.units, ROWS_PER_TASK), x=x, x_stride=x.stride(0), **arguments
        )
        arguments |= {"weights": self._weights, "panel_bytes": self._weights.stride(0)}
        groups = -(-self.inputs // layout.group)
        return first.then(kernel(product, self._target, layout).bind(grid, groups=groups, **arguments, **shared))

    def lookup(self, ids: Tensor) -> Tensor:
        if ids.numel() and not 0 <= int(ids.min()) <= int(ids.max()) < self.outputs:
            raise IndexError(f"a row outside the {self.outputs} of this matrix was asked for")
        out = torch.empty(*ids.shape, self.inputs)
        op = kernel(dequantize, self._target, self._layout).bind(
            Grid(Rows(ids.numel()), 1),
            ids=ids.to(torch.int32).contiguous(),
            out=out,
            inputs=self.inputs,
            weights=self._weights,
            panel_bytes=self._weights.stride(0),
        )
        self._team.program([op])()
        return out if self._order is None else out[..., self._order.argsort()]


def _joined(parts: list[Tensor], dim: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)
