"""Causal attention over the paged cache, with an online softmax, so that no score is ever written to memory.

A tile is a run of one sequence's tokens. The query heads that share a key head are laid out as further rows of the
tile, so each key is read once for all of them, and a single token still fills a matrix instruction.
"""

import triton
import triton.language as tl

from ..interface import BLOCK_SIZE
from .plan import TILE_FIELDS

BLOCK = tl.constexpr(BLOCK_SIZE)
FIELDS = tl.constexpr(TILE_FIELDS)
# Finite, so that a row which has seen no key yet computes exp(0) * 0 and not NaN.
LOWEST = tl.constexpr(-1e30)
# For one split. Fewer would not be worth a program of their own.
MIN_KEYS = tl.constexpr(128)


@triton.jit(do_not_specialize=["tiles_at", "splits", "window"])
def attend(
    q,
    keys,
    values,
    out,
    partials,
    sinks,
    plan,
    tiles_at,
    splits,
    window,
    scale,
    softcap,
    BIDIRECTIONAL: tl.constexpr,
    Q_ROW: tl.constexpr,
    OUT_ROW: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    KEY_LANES: tl.constexpr,
    VALUE_LANES: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
):
    """The grid is (tile and split, key head, part of the tile's rows). With `partials`, `merge` must follow."""
    tile, split, kv_head = tl.program_id(0) // splits, tl.program_id(0) % splits, tl.program_id(1)
    entry = plan + tiles_at + tile * FIELDS
    first_row, length, start, table = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2), tl.load(entry + 3)
    first_query = tl.program_id(2) * QUERIES
    if first_query < length * GROUP:
        queries = first_query + tl.arange(0, QUERIES)
        token, head = queries // GROUP, kv_head * GROUP + queries % GROUP
        live, position, row = token < length, start + token, (first_row + token).to(tl.int64)
        key_lane, value_lane = tl.arange(0, KEY_LANES)[None, :], tl.arange(0, VALUE_LANES)[None, :]
        query_at = q + (row * Q_ROW + head * KEY_WIDTH)[:, None] + key_lane
        query = tl.load(query_at, live[:, None] & (key_lane < KEY_WIDTH), 0.0)

        low = tl.maximum(start + first_query // GROUP - window + 1, 0)
        high = start + tl.minimum((first_query + QUERIES - 1) // GROUP + 1, length)
        visible = tl.load(entry + 4) if BIDIRECTIONAL else 0
        high = tl.maximum(high, visible)
        share = tl.maximum(tl.cdiv(high - low, splits * KEYS) * KEYS, MIN_KEYS)
        low += split * share
        high = tl.minimum(high, low + share)

        row_max = tl.full([QUERIES], LOWEST, tl.float32)
        total = tl.zeros([QUERIES], tl.float32)
        if sinks is not None:
            # A sink is a key with no value, and only one split may count it.
            row_max = tl.where(split == 0, tl.load(sinks + head).to(tl.float32), row_max)
            total = tl.where(split == 0, total + 1, total)
        acc = tl.zeros([QUERIES, VALUE_LANES], tl.float32)
        for first_key in range(low, high, KEYS):
            key_position = first_key + tl.arange(0, KEYS)
            # Unwritten memory may hold NaN, which a zero weight does not cancel, so it is never loaded.
            written = key_position < high
            block = tl.load(plan + table + key_position // BLOCK, written, 0).to(tl.int64)
            slot = ((block * BLOCK + key_position % BLOCK) * KV_HEADS + kv_head)[:, None]
            key = tl.load(keys + slot * KEY_WIDTH + key_lane, written[:, None] & (key_lane < KEY_WIDTH), 0.0)
            value = tl.load(
                values + slot * VALUE_WIDTH + value_lane, written[:, None] & (value_lane < VALUE_WIDTH), 0.0
            )
            # By default Triton would round float32 operands to TF32.
            scores = tl.dot(query, tl.trans(key), input_precision="ieee") * scale
            if softcap is not None:
                scores = (2 * tl.sigmoid(2 * scores / softcap) - 1) * softcap
            distance = position[:, None] - key_position[None, :]
            is_seen = (distance >= 0) | (key_position < visible)[None, :]
            scores = tl.where(written[None, :] & is_seen & (distance < window), scores, float("-inf"))
            new_max = tl.maximum(row_max, tl.max(scores, 1))
            weights, rescale = tl.exp(scores - new_max[:, None]), tl.exp(row_max - new_max)
            total = total * rescale + tl.sum(weights, 1)
            acc = tl.dot(weights.to(value.dtype), value, acc * rescale[:, None], input_precision="ieee")
            row_max = new_max

        wanted = live[:, None] & (value_lane < VALUE_WIDTH)
        if partials is None:
            out_at = out + (row * OUT_ROW + head * VALUE_WIDTH)[:, None] + value_lane
            tl.store(out_at, acc / tl.where(live, total, 1.0)[:, None], wanted)
        else:
            record = partials + ((tile * KV_HEADS * GROUP + head) * splits + split) * (VALUE_WIDTH + 2)
            tl.store(record, row_max, live)
            tl.store(record + 1, total, live)
            tl.store(record[:, None] + 2 + value_lane, acc, wanted)


@triton.jit(do_not_specialize=["tiles_at", "splits"])
def merge(
    partials,
    out,
    plan,
    tiles_at,
    splits,
    OUT_ROW: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    VALUE_LANES: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
):
    """Join the splits of one-token tiles. The grid is (tile, query head)."""
    tile, head = tl.program_id(0), tl.program_id(1)
    entry = plan + tiles_at + tile * FIELDS
    if tl.load(entry + 1) > 0:
        split, lane = tl.arange(0, MAX_SPLITS), tl.arange(0, VALUE_LANES)
        record = partials + ((tile * tl.num_programs(1) + head) * splits + split) * (VALUE_WIDTH + 2)
        used = split < splits
        row_max = tl.load(record, used, LOWEST)
        rescale = tl.exp(row_max - tl.max(row_max, 0))
        total = tl.sum(tl.load(record + 1, used, 0.0) * rescale, 0)
        acc = tl.load(record[:, None] + 2 + lane[None, :], used[:, None] & (lane < VALUE_WIDTH)[None, :], 0.0)
        out_at = out + tl.load(entry).to(tl.int64) * OUT_ROW + head * VALUE_WIDTH + lane
        tl.store(out_at, tl.sum(acc * rescale[:, None], 0) / total, lane < VALUE_WIDTH)
