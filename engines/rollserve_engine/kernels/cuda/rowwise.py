"""The work between the matrix products, each in one pass and in float32. The grid's first axis is the row."""

from math import prod

import triton
import triton.language as tl
from torch import Tensor

ELEMENTS = 1024  # for each program of an elementwise kernel


def lanes_for(width: int) -> int:
    """Triton's blocks are powers of two, and its matrix product takes none under 16."""
    return max(16, 1 << (width - 1).bit_length())


def row_stride(x: Tensor) -> int:
    """The distance between rows, each of which must be contiguous."""
    if x.is_contiguous():  # Torch reports any stride for a single row, and each would be compiled for.
        return prod(x.shape[1:])
    if not x[0].is_contiguous():
        raise ValueError(f"the rows of a tensor of shape {tuple(x.shape)} and strides {x.stride()} have gaps")
    return x.stride(0)


@triton.jit
def rms_norm(
    x, weight, out, epsilon, X_ROW: tl.constexpr, OUT_ROW: tl.constexpr, WIDTH: tl.constexpr, LANES: tl.constexpr
):
    row, lane = tl.program_id(0).to(tl.int64), tl.arange(0, LANES)
    column, live = tl.program_id(1) * WIDTH + lane, lane < WIDTH
    value = tl.load(x + row * X_ROW + column, live, 0.0).to(tl.float32)
    value *= tl.rsqrt(tl.sum(value * value, 0) / WIDTH + epsilon)
    tl.store(out + row * OUT_ROW + column, value * tl.load(weight + lane, live, 0.0).to(tl.float32), live)


@triton.jit
def rotate(
    x, cos, sin, X_ROW: tl.constexpr, HEADS: tl.constexpr, WIDTH: tl.constexpr, HALF: tl.constexpr, LANES: tl.constexpr
):
    row, pair = tl.program_id(0).to(tl.int64), tl.program_id(1) * LANES + tl.arange(0, LANES)
    live, angle = pair < HEADS * HALF, row * HALF + pair % HALF
    low_at = x + row * X_ROW + pair // HALF * WIDTH + pair % HALF
    low, high = tl.load(low_at, live, 0.0).to(tl.float32), tl.load(low_at + HALF, live, 0.0).to(tl.float32)
    c, s = tl.load(cos + angle), tl.load(sin + angle)
    tl.store(low_at, low * c - high * s, live)
    tl.store(low_at + HALF, high * c + low * s, live)


@triton.jit
def gate(product, out, OUT_ROW: tl.constexpr, WIDTH: tl.constexpr, LANES: tl.constexpr):
    """`silu(first half) * second half`."""
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * LANES + tl.arange(0, LANES)
    live, first_at = column < WIDTH, product + row * 2 * WIDTH + column
    first, second = tl.load(first_at, live, 0.0).to(tl.float32), tl.load(first_at + WIDTH, live, 0.0).to(tl.float32)
    tl.store(out + row * OUT_ROW + column, first * tl.sigmoid(first) * second, live)


@triton.jit
def store(
    k,
    v,
    keys,
    values,
    slots,
    K_ROW: tl.constexpr,
    V_ROW: tl.constexpr,
    K_SIZE: tl.constexpr,
    V_SIZE: tl.constexpr,
    LANES: tl.constexpr,
):
    """Copy each row's keys and values to its slot of the cache. A padding row has a negative slot."""
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * LANES + tl.arange(0, LANES)
    slot = tl.load(slots + row).to(tl.int64)
    is_key, is_value = column < tl.where(slot < 0, 0, K_SIZE), column < tl.where(slot < 0, 0, V_SIZE)
    tl.store(keys + slot * K_SIZE + column, tl.load(k + row * K_ROW + column, is_key), is_key)
    tl.store(values + slot * V_SIZE + column, tl.load(v + row * V_ROW + column, is_value), is_value)
