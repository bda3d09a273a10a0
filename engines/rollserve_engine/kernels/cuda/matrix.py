"""A matrix on the card, dense or quantized, and the launches that multiply by it.

Codes keep their stored width, packed along the inputs into int32 words from the lowest bits up. Codes of 5 and 6 bits
are two such planes: their low four bits, and the rest. The other fields are those of `QuantizedRows`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional

from ...metadata.quantization.scheme import Scheme
from ..lazy_tensor import LazyTensor
from ..quantized import MatrixSource, QuantizedRows
from . import products
from .rowwise import lanes_for, row_stride

FIELDS = ("low", "high", "scales", "minimums", "zero_points", "scale_multipliers", "minimum_multipliers")
TABLE_ZERO = 128  # is added to a table's signed bytes


class Tile(NamedTuple):
    rows: int
    outputs: int
    inputs: int


# A product takes the first that holds its rows. Past the last, cuBLAS over dequantized weights is faster.
TILES = (Tile(1, 8, 1024), Tile(16, 32, 256), Tile(64, 32, 128))
# An expert gets only a few of a step's rows, and there are many experts to fill the card.
EXPERT_TILES = (TILES[0], Tile(16, 32, 128), Tile(64, 64, 64))
FLOAT32_TILE = Tile(16, 32, 64)  # Those products run on registers, not on the matrix units.
DEQUANTIZED_TILE = (4, 1024)
SLAB = 1 << 25  # the most weights that are held dequantized at once


class Format(NamedTuple):
    """The constants that the kernels are compiled for."""

    bits: int = 0  # none if it is dense
    group: int = 0
    block: int = 0
    zero_point: int = 0
    low_table: int | None = None  # the bytes that the codes 0 to 7 stand for
    high_table: int | None = None

    @classmethod
    def of(cls, scheme: Scheme) -> Self:
        if not scheme.table:
            return cls(scheme.bits, scheme.group, scheme.block, scheme.zero_point or 0)
        table = bytes(value + TABLE_ZERO for value in scheme.table)
        low, high = (int.from_bytes(half, "little", signed=True) for half in (table[:8], table[8:]))
        return cls(scheme.bits, scheme.group, scheme.block, TABLE_ZERO, low, high)


def _words(values: Tensor, bits: int) -> Tensor:
    while bits < 8:
        values, bits = values[:, ::2] | values[:, 1::2] << bits, 2 * bits
    return values.flatten().contiguous().view(torch.int32).view(len(values), -1)


def _packed(rows: QuantizedRows, device: torch.device) -> dict[str, Tensor]:
    bits, codes = rows.scheme.bits, rows.codes.to(device)
    codes = functional.pad(codes, (0, -codes.shape[1] % products.PADDING.value))
    fields = {"low": _words(codes, 8) if bits == 8 else _words(codes & 15, 4)}
    if 4 < bits < 8:
        fields["high"] = _words(codes >> 4, bits - 4)
    return fields | {name: values for name in FIELDS[2:] if (values := getattr(rows, name)) is not None}


def dense_product(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor, accumulate: bool) -> None:
    if accumulate:
        out.addmm_(x, weight.T)
        if bias is not None:
            out.add_(bias)
    elif bias is None:
        torch.mm(x, weight.T, out=out)
    else:
        torch.addmm(bias, x, weight.T, out=out)


@dataclass
class Matrix:
    format: Format
    outputs: int  # of each expert, if it is a stack of them
    inputs: int
    fields: dict[str, Tensor]  # `FIELDS`, and its bias. A dense matrix is its `low`.
    order: Tensor | None = None  # as in `MatrixSource`

    @classmethod
    def of_codes(cls, like: MatrixSource, parts: Sequence[Tensor], device: torch.device) -> Self:
        """They pass through the host a few rows at a time."""
        assert like.scheme
        pieces = [
            piece for part in parts if isinstance(part, LazyTensor) for run in part.runs for piece in run.pieces()
        ]
        *firsts, outputs = accumulate((piece.rows for piece in pieces), initial=0)
        fields: dict[str, Tensor] = {}
        for first, piece in zip(firsts, pieces, strict=True):
            rows = piece.source.read(piece.start, piece.stop)
            assert isinstance(rows, QuantizedRows)
            for name, values in _packed(rows, device).items():
                if not first:
                    fields[name] = values.new_empty((outputs, values.shape[1]), device=device)
                fields[name][first : first + piece.rows] = values
        order = None if like.order is None else like.order.to(device, torch.int64, copy=True)
        return cls(Format.of(like.scheme), outputs, like.shape[1], fields, order)

    def stacks_with(self, other: Self) -> bool:
        ours, theirs = (
            (one.format, one.inputs, {name: (values.shape, values.dtype) for name, values in one.fields.items()})
            for one in (self, other)
        )
        return ours == theirs and self.order is None and other.order is None

    @classmethod
    def stack(cls, experts: Sequence[Self]) -> Self:
        """Each expert is left as a view of the stack, so that its own memory is freed."""
        fields = {name: torch.cat([expert.fields[name] for expert in experts]) for name in experts[0].fields}
        for name, values in fields.items():
            for expert, own in zip(experts, values.chunk(len(experts)), strict=True):
                expert.fields[name] = own
        return replace(experts[0], fields=fields)

    @property
    def _arguments(self) -> tuple[object, ...]:
        return self.outputs, self.inputs, *map(self.fields.get, FIELDS), *self.format

    def _launch(self, x: Tensor, out: Tensor, tile: Tile, accumulate: bool, offsets: Tensor | None = None) -> None:
        if x.dtype == torch.float32 and tile.rows > 1:
            tile = FLOAT32_TILE
        rows, experts = len(x), 0 if offsets is None else len(offsets) - 1
        # Each expert may leave one tile partly filled.
        grid = -(-self.outputs // tile.outputs), min(rows, -(-rows // tile.rows) + experts)
        step = x, out, self.fields.get("bias"), offsets, row_stride(x), row_stride(out), rows, int(accumulate), experts
        products.multiply[grid](*step, *self._arguments, lanes_for(experts), *tile)

    def multiply(self, x: Tensor, out: Tensor, accumulate: bool) -> None:
        bias = self.fields.get("bias")
        if not self.format.bits:
            return dense_product(x, self.fields["low"], bias, out, accumulate)
        if self.order is not None:
            x = x.index_select(1, self.order)
        if tile := next((tile for tile in TILES if len(x) <= tile.rows), None):
            return self._launch(x, out, tile, accumulate)
        slab = x.new_empty((min(self.outputs, max(64, SLAB // self.inputs // 64 * 64)), self.inputs))
        for first in range(0, self.outputs, len(slab)):
            own, weights = slice(first, first + len(slab)), slab[: self.outputs - first]
            self._dequantize(None, first, weights)
            dense_product(x, weights, None if bias is None else bias[own], out[:, own], accumulate)
        return None

    def multiply_experts(self, x: Tensor, out: Tensor, offsets: Tensor, step_rows: int) -> None:
        """`x` is sorted by expert. It has `top_k` rows for each of the step's."""
        tile = EXPERT_TILES[(step_rows > 1) + (step_rows > TILES[-1].rows)]
        self._launch(x, out, tile, False, offsets)

    def _dequantize(self, ids: Tensor | None, shift: int, out: Tensor) -> None:
        grid = -(-len(out) // DEQUANTIZED_TILE[0]), -(-self.inputs // DEQUANTIZED_TILE[1])
        products.dequantize[grid](ids, out, len(out), shift, *self._arguments, *DEQUANTIZED_TILE)

    def lookup(self, ids: Tensor, first: int, out: Tensor) -> None:
        """Fills the rows of `out` whose ids it has. Its own first row has the id `first`."""
        if self.order is None:
            return self._dequantize(ids, -first, out)
        reordered = out.index_select(1, self.order)
        self._dequantize(ids, -first, reordered)
        out.index_copy_(1, self.order, reordered)
        return None
