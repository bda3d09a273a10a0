"""Products over weights that are unpacked in registers, a tile at a time. `matrix.py` says how they are held.

A matrix is passed as its seven tensors and the six constants of its `Format`. Its sizes are not constants, so that all
the matrices of one format share what is compiled.
"""

import triton
import triton.language as tl

PADDING = tl.constexpr(32)  # A row's codes are a multiple of this many, so that each row starts a word.
# The float 2**23. With a code in its low bits it is 2**23 + code, at a fraction of a conversion's cost.
MAGIC_BITS, MAGIC = tl.constexpr(0x4B000000), tl.constexpr(float(1 << 23))


@triton.jit
def _plane(plane, row, live, first, inputs, BITS: tl.constexpr, INPUTS: tl.constexpr):
    """[rows, INPUTS] fields of so many bits, from the input `first` on."""
    words = tl.cdiv(inputs, PADDING) * (PADDING * BITS // 32)
    word = first // PADDING * (PADDING * BITS // 32) + tl.arange(0, INPUTS * BITS // 32)
    fields = tl.load(plane + row[:, None] * words + word[None, :], live[:, None] & (word < words)[None, :], 0)
    for halvings in tl.static_range(5):
        if 16 >> halvings >= BITS:
            fields = tl.interleave(fields, fields >> (16 >> halvings))
    return fields & ((1 << BITS) - 1)


@triton.jit
def _for_each(values, row, live, start, inputs, SIZE: tl.constexpr):
    """Of `values`, which has one for every SIZE inputs, those at the inputs `start`."""
    at = values + row[:, None] * tl.cdiv(inputs, SIZE) + (start // SIZE)[None, :]
    return tl.load(at, live[:, None] & (start < inputs)[None, :], 0).to(tl.float32)


@triton.jit
def _weights(
    matrix,
    row,
    live,
    first,
    inputs,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK: tl.constexpr,
    ZERO: tl.constexpr,
    LOW_TABLE: tl.constexpr,
    HIGH_TABLE: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
):
    """A tile of [OUTPUTS, INPUTS]. Where it passes the matrix's edge, it is finite."""
    low, high, scales, minimums, zero_points, scale_multipliers, minimum_multipliers = matrix
    if BITS == 0:
        column = first + tl.arange(0, INPUTS)
        tile = tl.load(low + row[:, None] * inputs + column[None, :], live[:, None] & (column < inputs)[None, :], 0.0)
    else:
        codes = _plane(low, row, live, first, inputs, 8 if BITS == 8 else 4, INPUTS)
        if high is not None:
            codes |= _plane(high, row, live, first, inputs, BITS - 4, INPUTS) << 4
        if LOW_TABLE is not None:
            eight = tl.where(codes < 8, tl.full([], LOW_TABLE, tl.int64), tl.full([], HIGH_TABLE, tl.int64))
            codes = (eight >> ((codes & 7) * 8)).to(tl.int32) & 255
        UNIT: tl.constexpr = 16 if GROUP % 32 else 32  # It lies within one group.
        start = first + tl.arange(0, INPUTS // UNIT) * UNIT
        steps = (tl.reshape(codes, [OUTPUTS, INPUTS // UNIT, UNIT]) | MAGIC_BITS).to(tl.float32, bitcast=True)
        if zero_points is not None:
            steps -= (_for_each(zero_points, row, live, start, inputs, GROUP) + MAGIC)[:, :, None]
        else:
            steps -= MAGIC + ZERO
        scale = _for_each(scales, row, live, start, inputs, BLOCK)
        if scale_multipliers is not None:
            scale *= _for_each(scale_multipliers, row, live, start, inputs, GROUP)
        steps *= scale[:, :, None]
        if minimums is not None:
            minimum = _for_each(minimums, row, live, start, inputs, BLOCK)
            if minimum_multipliers is not None:
                minimum *= _for_each(minimum_multipliers, row, live, start, inputs, GROUP)
            steps += minimum[:, :, None]
        tile = tl.reshape(steps, [OUTPUTS, INPUTS])
    return tile


@triton.jit
def _expert_tile(offsets, experts, tile, LANES: tl.constexpr, ROWS: tl.constexpr):
    """The expert whose rows this tile has, its first row, and the end of that expert's rows. A spare tile has none."""
    lane = tl.arange(0, LANES)
    starts, ends = tl.load(offsets + lane, lane < experts, 0), tl.load(offsets + lane + 1, lane < experts, 0)
    tiles = tl.cdiv(ends - starts, ROWS)
    within = tile - (tl.cumsum(tiles, 0) - tiles)
    owns = (within >= 0) & (within < tiles)
    first_row = tl.sum(tl.where(owns, starts + within * ROWS, 0), 0)
    return tl.sum(tl.where(owns, lane, 0), 0), first_row, tl.sum(tl.where(owns, ends, 0), 0)


@triton.jit(do_not_specialize=["rows", "accumulate"])
def multiply(
    x,
    out,
    bias,
    offsets,
    x_row,
    out_row,
    rows,
    accumulate,
    experts,
    outputs,
    inputs,
    low,
    high,
    scales,
    minimums,
    zero_points,
    scale_multipliers,
    minimum_multipliers,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK: tl.constexpr,
    ZERO: tl.constexpr,
    LOW_TABLE: tl.constexpr,
    HIGH_TABLE: tl.constexpr,
    EXPERT_LANES: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
):
    """The grid is (tile of outputs, tile of rows).

    With `offsets`, the matrix is a stack of experts', and expert `e` has the rows `offsets[e]` to `offsets[e + 1]`.
    """
    expert, first_row, end = 0, tl.program_id(1) * ROWS, rows
    if offsets is not None:
        expert, first_row, end = _expert_tile(offsets, experts, tl.program_id(1), EXPERT_LANES, ROWS)
    if first_row < end:
        output, row = tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS), (first_row + tl.arange(0, ROWS)).to(tl.int64)
        live, own = output < outputs, (expert * outputs + output).to(tl.int64)
        # One row would leave the matrix units idle, and pay for laying the weights out for them.
        sums = tl.zeros([OUTPUTS, INPUTS // 32] if ROWS == 1 else [ROWS, OUTPUTS], tl.float32)
        for first in range(0, inputs, INPUTS):
            tile = _weights(
                (low, high, scales, minimums, zero_points, scale_multipliers, minimum_multipliers),
                *(own, live, first, inputs, BITS, GROUP, BLOCK, ZERO, LOW_TABLE, HIGH_TABLE, OUTPUTS, INPUTS),
            )
            column = first + tl.arange(0, INPUTS)
            if ROWS == 1:
                # As a vector it takes the tile's layout. As a matrix it would send the tile through shared memory.
                given = tl.load(x + tl.cast(first_row, tl.int64) * x_row + column, column < inputs, 0.0)
                terms = tile.to(tl.float32) * given.to(tl.float32)[None, :]
                sums += tl.sum(tl.reshape(terms, [OUTPUTS, INPUTS // 32, 32]), 2)
            else:
                given_at = x + row[:, None] * x_row + column[None, :]
                given = tl.load(given_at, (row < end)[:, None] & (column < inputs)[None, :], 0.0)
                sums = tl.dot(given, tl.trans(tile.to(given.dtype)), sums, input_precision="ieee")
        total = tl.sum(sums, 1)[None, :] if ROWS == 1 else sums
        if bias is not None:
            total += tl.load(bias + own, live, 0.0).to(tl.float32)[None, :]
        out_at, wanted = out + row[:, None] * out_row + output[None, :], (row < end)[:, None] & live[None, :]
        if accumulate:
            total += tl.load(out_at, wanted, 0.0).to(tl.float32)
        tl.store(out_at, total, wanted)


@triton.jit(do_not_specialize=["count", "shift"], do_not_specialize_on_alignment=["ids"])
def dequantize(
    ids,
    out,
    count,
    shift,
    outputs,
    inputs,
    low,
    high,
    scales,
    minimums,
    zero_points,
    scale_multipliers,
    minimum_multipliers,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK: tl.constexpr,
    ZERO: tl.constexpr,
    LOW_TABLE: tl.constexpr,
    HIGH_TABLE: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
):
    """Row `i` of `out` becomes the matrix's row `ids[i] + shift`, if it has one. Without `ids`, `i + shift`."""
    index, first = (tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS)).to(tl.int64), tl.program_id(1) * INPUTS
    row = index + shift
    if ids is not None:
        row = tl.load(ids + index, index < count, 0).to(tl.int64) + shift
    live, column = (index < count) & (row >= 0) & (row < outputs), (first + tl.arange(0, INPUTS))[None, :]
    tile = _weights(
        (low, high, scales, minimums, zero_points, scale_multipliers, minimum_multipliers),
        *(row, live, first, inputs, BITS, GROUP, BLOCK, ZERO, LOW_TABLE, HIGH_TABLE, OUTPUTS, INPUTS),
    )
    tl.store(out + index[:, None] * inputs + column, tile, live[:, None] & (column < inputs))
