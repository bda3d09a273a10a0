"""Gated DeltaNet for all the sequences of a step at once. A program keeps its part of a state in registers.

The plan is the number of sequences, where each one's updates begin and end, and the updates. An update is (first row,
tokens, the slot to start from, the slot to end in). The grid's first axis does not depend on the step: each program
takes every so many sequences.
"""

import triton
import triton.language as tl

from ..interface import L2_EPSILON

UPDATE_FIELDS = 4
FIELDS, EPSILON = tl.constexpr(UPDATE_FIELDS), tl.constexpr(L2_EPSILON)
SOFTPLUS_LIMIT = tl.constexpr(20.0)  # Past it, softplus is its input.


@triton.jit
def _update(entry, slots, SLOT: tl.constexpr):
    source, target = tl.load(entry + 2).to(tl.int64), tl.load(entry + 3).to(tl.int64)
    return tl.load(entry).to(tl.int64), tl.load(entry + 1), slots + source * SLOT, slots + target * SLOT


@triton.jit
def _inputs(given, history, token, live, ROW: tl.constexpr, CHANNELS: tl.constexpr, PAST: tl.constexpr):
    """Those of an update's tokens. The tokens before its first are in the history."""
    new = tl.load(given + token * ROW, live & (token >= 0), 0.0).to(tl.float32)
    return new + tl.load(history + (token + PAST) * CHANNELS, live & (token < 0), 0.0)


@triton.jit
def convolve(
    qkv,
    mixed,
    slots,
    taps,
    plan,
    ROW: tl.constexpr,
    SLOT: tl.constexpr,
    CHANNELS: tl.constexpr,
    PAST: tl.constexpr,
    PAST_LANES: tl.constexpr,
    TOKENS: tl.constexpr,
    LANES: tl.constexpr,
):
    """The causal convolution and its SiLU, into `mixed`. The grid's second axis is the channels."""
    channel = (tl.program_id(1) * LANES + tl.arange(0, LANES))[None, :]
    live = channel < CHANNELS
    for sequence in range(tl.program_id(0), tl.load(plan), tl.num_programs(0)):
        for entry in range(tl.load(plan + sequence + 1), tl.load(plan + sequence + 2), FIELDS):
            row, length, source, target = _update(plan + entry, slots, SLOT)
            given, history = qkv + row * ROW + channel, source + channel
            for first in range(0, length, TOKENS):
                token = (first + tl.arange(0, TOKENS))[:, None]
                wanted, total = live & (token < length), tl.zeros([TOKENS, LANES], tl.float32)
                for tap in tl.static_range(PAST + 1):
                    weight = tl.load(taps + channel * (PAST + 1) + tap, live, 0.0)
                    total += weight * _inputs(given, history, token + tap - PAST, wanted, ROW, CHANNELS, PAST)
                tl.store(mixed + (row + token) * CHANNELS + channel, total * tl.sigmoid(total), wanted)
            place = tl.arange(0, PAST_LANES)[:, None]
            kept = live & (place < PAST)
            newest = _inputs(given, history, length - PAST + place, kept, ROW, CHANNELS, PAST)
            # The target may be this update's source, and is the next one's.
            tl.debug_barrier()
            tl.store(target + place * CHANNELS + channel, newest, kept)
            tl.debug_barrier()


@triton.jit
def _unit(at, live):
    vector = tl.load(at, live, 0.0)
    return vector * tl.rsqrt(tl.sum(vector * vector, 0) + EPSILON)


@triton.jit
def recur(
    mixed,
    b,
    a,
    out,
    slots,
    rates,
    dt_bias,
    plan,
    B_ROW: tl.constexpr,
    A_ROW: tl.constexpr,
    OUT_ROW: tl.constexpr,
    SLOT: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    KEY_LANES: tl.constexpr,
    VALUE_LANES: tl.constexpr,
):
    """The gated delta rule, token by token. The grid's other axes are the head, and the part of its values."""
    KEYS: tl.constexpr = KEY_HEADS * KEY_WIDTH
    head, key_lane = tl.program_id(1), tl.arange(0, KEY_LANES)
    value_lane = tl.program_id(2) * VALUE_LANES + tl.arange(0, VALUE_LANES)
    is_key, is_value = key_lane < KEY_WIDTH, value_lane < VALUE_WIDTH
    key_column, value_column = head // (HEADS // KEY_HEADS) * KEY_WIDTH + key_lane, head * VALUE_WIDTH + value_lane
    cell = SLOT + ((head - HEADS) * KEY_WIDTH + key_lane)[:, None] * VALUE_WIDTH + value_lane[None, :]
    is_cell, rate, bias = is_key[:, None] & is_value[None, :], tl.load(rates + head), tl.load(dt_bias + head)
    for sequence in range(tl.program_id(0), tl.load(plan), tl.num_programs(0)):
        for entry in range(tl.load(plan + sequence + 1), tl.load(plan + sequence + 2), FIELDS):
            first_row, length, source, target = _update(plan + entry, slots, SLOT)
            state = tl.load(source + cell, is_cell, 0.0)
            for token in range(length):
                row = first_row + token
                given = mixed + row * (2 * KEYS + HEADS * VALUE_WIDTH)
                query, key = _unit(given + key_column, is_key), _unit(given + KEYS + key_column, is_key)
                value = tl.load(given + 2 * KEYS + value_column, is_value, 0.0)
                step = tl.load(a + row * A_ROW + head).to(tl.float32) + bias
                state *= tl.exp(-rate * tl.where(step > SOFTPLUS_LIMIT, step, tl.log(1 + tl.exp(step))))
                beta = tl.sigmoid(tl.load(b + row * B_ROW + head).to(tl.float32))
                state += key[:, None] * (beta * (value - tl.sum(state * key[:, None], 0)))[None, :]
                result = tl.sum(state * query[:, None], 0) * KEY_WIDTH**-0.5
                tl.store(out + row * OUT_ROW + value_column, result, is_value)
            tl.debug_barrier()
            tl.store(target + cell, state, is_cell)
            tl.debug_barrier()
